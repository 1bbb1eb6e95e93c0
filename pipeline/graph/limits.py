"""How old or large a model may be. Past a limit, it is refused before any work is done on it."""

from graphkiln.runtime.errors import ModelError

OLDEST_OPSET = 7
MAX_NODES = 1_000_000  # With functions inlined.
MAX_DEPTH = 24  # Subgraphs and function calls, one inside another.
MAX_RANK = 31  # One less than a cell holds, as stacking a loop's outputs adds an axis.
MAX_STREAMS = 64
MAX_TENSOR_BYTES = 2**40


def check_nodes(count: int) -> int:
    if count > MAX_NODES:
        raise ModelError(
            f"The model has more than {MAX_NODES:,} nodes, counting those of its functions.",
            hint="Export repeated steps as a Loop, or split the model.",
        )
    return count


def check_depth(depth: int) -> int:
    if depth > MAX_DEPTH:
        raise ModelError(
            f"The model nests subgraphs or function calls more than {MAX_DEPTH} deep.",
            hint="A function may not call itself. Otherwise, flatten the control flow.",
        )
    return depth


def check_tensor(name: str, rank: int, least_bytes: int) -> None:
    if rank > MAX_RANK:
        raise ModelError(
            f"The tensor {name!r} has {rank} dimensions, and the limit is {MAX_RANK}.",
            hint="Merge some of its dimensions in the source model.",
        )
    if least_bytes > MAX_TENSOR_BYTES:
        raise ModelError(
            f"The tensor {name!r} would take {least_bytes:,} bytes, and the limit is 1 TiB.",
            hint="Check the shapes given, or compile for smaller ones.",
        )
