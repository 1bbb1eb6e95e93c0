"""Telling the user what a session does differently from what was asked.

Most sessions have nothing to say, so they do not wait for `logging` to be imported.
"""

from functools import cache

from graphkiln.runtime.errors import GraphKilnError

_LONGEST_REASON = 400


def report_compiling(model: str) -> None:
    import logging

    logging.getLogger("graphkiln").info("GraphKiln: compiling %s, once.", model)


@cache
def say_once(sentence: str) -> None:
    """A log, and no warning: a program that turns warnings into errors must keep working."""
    import logging

    logging.getLogger("graphkiln").warning("GraphKiln: %s.", " ".join(sentence.split()).rstrip("."))


def report_refusal(model: str, reason: str) -> None:
    say_once(f"ONNX Runtime runs {model}. The reason: {reason}")


def explain(error: Exception) -> str:
    """Return the cause in one line, without a remedy that is meant for the command line."""
    import textwrap

    cause = error.message if isinstance(error, GraphKilnError) else str(error)
    return textwrap.shorten(cause, _LONGEST_REASON)
