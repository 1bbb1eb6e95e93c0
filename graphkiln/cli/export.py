"""`graphkiln export`."""

from pathlib import Path
from typing import Annotated

import typer

from graphkiln.cli.arguments import Json, KilnFile
from graphkiln.cli.output import out, print_json, print_note
from graphkiln.files import check_destination, mode_of, writing


def export(
    model: KilnFile,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write to.")
    ],
    name: Annotated[str, typer.Option(help="The library's name, and its C prefix.")] = "model",
    as_json: Json = False,
) -> None:
    """Write a compiled model as a C library, with its header, weights and an example."""
    from graphkiln.runtime import cpu, read_description
    from graphkiln.runtime.atomic import Drafts
    from graphkiln.store import open_store
    from graphkiln.tools.export.files import EXAMPLE, export_files, is_own_example

    description, written = read_description(model), []
    with writing(output), Drafts(mode_of(model)) as drafts:
        for file, chunks in export_files(model, name, open_store()):
            check_destination(output / file, model)
            place = (output / file).resolve()
            if file == EXAMPLE and place.is_file() and not is_own_example(place.read_bytes()):
                print_note(f"{output / file} was edited, and is kept. Remove it to get a new one.")
                continue
            drafts.write(place, chunks)
            written.append(str(output / file))
    if as_json:
        print_json({"files": written})
        return
    build = f'cc example.c -o example -L. -l{name} -lpthread -ldl -Wl,-rpath,"$PWD" && ./example'
    where = "in that folder"
    if cpu.missing_features(description.cpu_features):
        where = f"copy that folder to a machine that runs {description.target}, and there"
    out.print(f"Wrote {', '.join(written)}\nTo try it, {where}:\n  {build}", soft_wrap=True)
