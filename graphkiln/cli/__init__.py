"""The command line: the table of commands, and the one place where errors become exit statuses."""

import gc
import os
import sys
from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from graphkiln import __version__
from graphkiln.cli.output import print_error, print_json
from graphkiln.pipeline.collector import collecting_seldom
from graphkiln.runtime.errors import GraphKilnError, RequestError
from graphkiln.store.urls import redact

COMMANDS: dict[str, dict[str, str]] = {
    "Models": {
        "compile": "compile:compile_model",
        "run": "run:run",
        "inspect": "inspect:inspect",
        "verify": "verify:verify",
        "bench": "bench:bench",
        "export": "export:export",
        "bank": "bank:app",
        "options": "options:options",
        "atc": "atc.command:atc",
    },
    "Batches": {
        "plan": "plan:plan",
        "submit": "batches:submit",
        "status": "batches:status",
        "wait": "batches:wait",
        "fetch": "batches:fetch",
        "retry": "batches:retry",
        "cancel": "batches:cancel",
        "batches": "history:batches",
        "logs": "history:logs",
        "diff": "history:diff",
    },
    "The farm": {
        "worker": "farm:worker",
        "workers": "farm:workers",
        "scheduler": "farm:scheduler",
        "schedule": "schedule:app",
        "cache": "cache:app",
        "serve": "serve:serve",
        "doctor": "farm:doctor",
    },
}
"""Commands by section of the help. Each is a function or a `typer.Typer` in this package.

`--help` imports them all, so they import the compiler and the farm inside their functions.
"""

_OWN_PARSER = {
    "allow_extra_args": True,
    "ignore_unknown_options": True,
    "help_option_names": ["--help"],
}


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command and exit with its status."""
    if arguments is None:  # Looking for its plugins reads a file of every installed package.
        os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
    with collecting_seldom():
        status = _report(list(sys.argv[1:] if arguments is None else arguments) or ["--help"])
        if arguments is None:  # The process is ours, so a last search for cycles would be wasted.
            gc.freeze()
    sys.exit(status)


def _report(arguments: list[str]) -> int:
    try:
        return _run(arguments)
    except GraphKilnError as error:
        error.message = redact(error.message)  # It may quote an argument.
        print_error(error)
        if "--json" in arguments:
            print_json({"error": {"message": error.message, "hint": error.hint}})
        return error.exit_status


def _run(arguments: list[str]) -> int:
    try:
        status = _application(arguments[0])(arguments, "graphkiln", standalone_mode=False)
    except typer.Abort:
        return 130
    except typer.TyperException as error:
        known = any(arguments[0] in section for section in COMMANDS.values())
        command = f"graphkiln {arguments[0]}" if known else "graphkiln"
        raise RequestError(error.format_message(), f"See `{command} --help`.") from None
    except MemoryError:
        raise GraphKilnError(
            "This machine ran out of memory.", "Free some memory, or use smaller shapes."
        ) from None
    except OSError as error:
        place = f": {error.filename}" if error.filename else ""
        raise GraphKilnError(f"{error.strerror or error}{place}.") from None
    return status if isinstance(status, int) else 0


class _Sections(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for title, names in COMMANDS.items():
            listed = [(name, self.commands[name]) for name in names if name in self.commands]
            rows = [(name.ljust(9), command.get_short_help_str(200)) for name, command in listed]
            with formatter.section(title):
                formatter.write_dl(rows)


def _application(wanted: str) -> Any:
    """Build the application with the wanted command alone, or else with all of them."""
    rows = [row for commands in COMMANDS.values() for row in commands.items()]
    chosen = [row for row in rows if row[0] == wanted]
    app = typer.Typer(
        cls=_Sections,
        rich_markup_mode=None,  # Boxes leave too little room for flags.
        callback=_root,
        add_completion=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name, place in chosen or rows:
        command = resolve_name(f"{__name__}.{place}")
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            settings = _OWN_PARSER if name == "atc" else None
            app.command(name, context_settings=settings)(command)
    return typer.main.get_command(app)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"graphkiln {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Compile neural networks into verified native models for CPUs."""
