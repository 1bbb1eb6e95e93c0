"""Check the manual: `python -m scripts.check_docs [PAGE...]`, by default every page.

Every link must lead somewhere, and every block of code must be one of these:

    ```sh                   commands; those of a page share one shell
    ```python               a program of its own
    ```yaml                 (or any other language) a file, named by a comment on its first line,
                            which a later block of the page must use
    ```text, ```proto       not code: output, a diagram or a schema
    ```sh skip: REASON      an example that cannot run here

Each page runs in a new folder, with the checkout's examples/ and what make_model.py writes.
"""

import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt
from markdown_it.token import Token

from graphkiln.runtime.cpu import usable_cores

CHECKOUT = Path(__file__).resolve().parents[1]

_NOT_CODE = ("text", "proto")
_FILE_NAME = re.compile(r"(?:#|//) ([\w.-]+\.\w+)\n")
_DASHBOARD_PORT = "8700"  # Replaced by a free one, since a real dashboard may be running.
_SECONDS_PER_PAGE = 600

# The servers that a page leaves running are stopped, the last one first.
_PREAMBLE = """set -euo pipefail
trap 'for job in $(jobs -p | tac); do kill $job && wait $job || true; done' EXIT
"""


@dataclass(frozen=True)
class Block:
    line: int
    language: str
    remark: str  # What follows the language.
    code: str

    @property
    def is_skipped(self) -> bool:
        return bool(re.fullmatch(r"skip: \S.*", self.remark))

    @property
    def runs(self) -> bool:
        return self.language in ("sh", "python") and not self.is_skipped

    @property
    def file(self) -> str | None:
        named = None if self.runs or self.is_skipped else _FILE_NAME.match(self.code)
        return named[1] if named else None


class Page:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = os.path.relpath(path)
        self._tokens = MarkdownIt("commonmark").enable("table").parse(path.read_text("utf-8"))
        self.blocks = [_block(t) for t in self._tokens if t.type in ("fence", "code_block")]

    def anchors(self) -> set[str]:
        """Return the headings as GitHub spells them in links."""
        opens = (n for n, token in enumerate(self._tokens) if token.type == "heading_open")
        titles = (self._tokens[n + 1].content.lower() for n in opens)
        return {re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles}

    def links(self) -> Iterator[str]:
        for token in (child for parent in self._tokens for child in parent.children or ()):
            if token.type in ("link_open", "image"):
                yield str(token.attrs.get("href", token.attrs.get("src")))


def broken_links(page: Page) -> Iterator[str]:
    for link in page.links():
        parts = urlsplit(link)
        if parts.scheme:
            continue
        target = page.path.parent / unquote(parts.path) if parts.path else page.path
        if not target.exists():
            yield f"{page.name}: the link {link} leads to no file."
        elif parts.fragment and unquote(parts.fragment) not in Page(target).anchors():
            yield f"{page.name}: the link {link} leads to no heading."


def unchecked_blocks(page: Page) -> Iterator[str]:
    """Name the blocks that would neither run nor say why not."""
    for index, block in enumerate(page.blocks):
        place = f"{page.name}:{block.line}"
        if block.remark and not block.is_skipped:
            yield f"{place}: only `skip: REASON` may follow the language."
        elif block.file:
            users = (later for later in page.blocks[index + 1 :] if later.runs)
            if not any(block.file in user.code for user in users):
                yield f"{place}: no later example uses {block.file}."
        elif block.language in _NOT_CODE:
            if re.search(r"^(\$ )?graphkiln ", block.code, re.MULTILINE):
                yield f"{place}: this holds commands, so mark it as sh."
        elif not (block.runs or block.is_skipped):
            yield f"{place}: this is not sh, python, text or a file that its first line names."


def run_examples(page: Page, start: Path) -> list[str]:
    """Run a page in a copy of the folder `start`, and return what went wrong."""
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        folder, script, log = (Path(scratch, name) for name in ("page", "script", "log"))
        shutil.copytree(start, folder, symlinks=True)
        script.write_text(_script(page), "utf-8")
        status = _run_shell(script, folder, log)
        output = log.read_text("utf-8", "replace")
    if status or _banner(page, "end") not in output:
        place, _, printed = output.rpartition("\n==== ")[2].partition("\n")
        return [f"{place}: the example stopped the page, with status {status}.\n{printed}"]
    count = sum(block.runs or bool(block.file) for block in page.blocks)
    print(f"{page.name}: {count} examples ran in {time.monotonic() - started:.0f} s", flush=True)
    return []


def _block(token: Token) -> Block:
    language, _, remark = token.info.strip().partition(" ")
    return Block((token.map or [0])[0] + 1, language, remark, token.content)


def _banner(page: Page, place: int | str) -> str:
    return f"\n==== {page.name}:{place}"


def _script(page: Page) -> str:
    lines = [_PREAMBLE]
    for block in page.blocks:
        announce = f"echo {shlex.quote(_banner(page, block.line))}"
        if block.file:
            lines.append(f"printf %s {shlex.quote(block.code)} > {block.file}")
        elif block.runs and block.language == "python":
            lines += [announce, f"python -c {shlex.quote(block.code)}"]
        elif block.runs:
            lines += [announce, block.code]
    lines.append(f"echo {shlex.quote(_banner(page, 'end'))}")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return "\n".join(lines).replace(_DASHBOARD_PORT, str(listener.getsockname()[1]))


def _environment(folder: Path) -> dict[str, str]:
    """Keep the examples away from the farm and the store of whoever runs them."""
    kept = {name: text for name, text in os.environ.items() if not name.startswith("GRAPHKILN_")}
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return {**kept, "PATH": path, "GRAPHKILN_STORE": str(folder / "store")}


def _run_shell(script: Path, folder: Path, log: Path) -> int:
    with log.open("wb") as output:
        shell = subprocess.Popen(
            ["bash", script],
            cwd=folder,
            env=_environment(folder),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            process_group=0,
        )
    with suppress(subprocess.TimeoutExpired):
        shell.wait(_SECONDS_PER_PAGE)
    with suppress(ProcessLookupError):
        os.killpg(shell.pid, signal.SIGKILL)
    return shell.wait()


def _prepare(folder: Path) -> None:
    """Write the sample model, and compile it so that the pages share one build of the kernels."""
    (folder / "examples").symlink_to(CHECKOUT / "examples")
    commands = "python examples/make_model.py && graphkiln compile net.onnx && rm net.kiln"
    subprocess.run(
        commands,
        shell=True,
        cwd=folder,
        env=_environment(folder),
        check=True,
        stdout=subprocess.DEVNULL,
    )


def main(names: list[str]) -> int:
    paths = [*map(Path, names)] or [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
    pages = [Page(path) for path in paths]
    faults = [fault for page in pages for fault in (*broken_links(page), *unchecked_blocks(page))]
    for page in pages:
        for block in (block for block in page.blocks if block.is_skipped):
            print(f"{page.name}:{block.line}: {block.remark}")
    runnable = [page for page in pages if any(block.runs for block in page.blocks)]
    with tempfile.TemporaryDirectory() as start, ThreadPoolExecutor(usable_cores()) as pool:
        _prepare(Path(start))
        for found in pool.map(lambda page: run_examples(page, Path(start)), runnable):
            faults += found
    print(*faults, sep="\n", file=sys.stderr)
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
