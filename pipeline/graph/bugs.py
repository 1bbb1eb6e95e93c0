"""Reports the compiler's own mistakes as such, with the node that showed them."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from graphkiln.pipeline.graph.model import Node
from graphkiln.runtime.errors import BuildError

MISTAKES = (
    *(ArithmeticError, AssertionError, AttributeError, LookupError, NameError),
    *(RuntimeError, StopIteration, TypeError, ValueError),
)
"""What Python raises for faulty code. A lack of memory, disk or time is none of these."""


class CompilerBug(BuildError):
    """Nothing may catch this to fall back or to try another way."""


@contextmanager
def working_on(node: Node | str) -> Iterator[None]:
    """A source's node that is not imported yet is given by its label."""
    try:
        yield
    except MISTAKES as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        label = node if isinstance(node, str) else node.label
        raise CompilerBug(
            f"GraphKiln has a bug, which {label} shows: {type(error).__name__} at "
            f"{Path(frame.filename).name}:{frame.lineno}: {error}",
            hint="Please report it, with this message and if you can with the model.",
        ) from error
