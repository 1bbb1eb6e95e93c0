"""Finding the tensors that options name."""

from graphkiln.pipeline.graph.signature import Signature
from graphkiln.pipeline.request.options import Options


def find_input(signature: Signature, name: str) -> str | None:
    """Resolve an input's name, TensorFlow's `x` for `x:0`, or `#0` for the first input."""
    spellings = {f"#{index}": port.name for index, port in enumerate(signature.inputs)}
    spellings |= {port.name.removesuffix(":0"): port.name for port in signature.inputs}
    spellings |= {port.name: port.name for port in signature.inputs}
    return spellings.get(name)


def find_tensor(signature: Signature, name: str) -> str | None:
    """Resolve a tensor's name, ATC's `node:index`, or TensorFlow's `x` for `x:0`."""
    for spelling in (name, f"{name}:0"):
        if spelling in signature.tensors:
            return spelling
    node, _, index = name.rpartition(":")
    results = {str(i): result for i, result in enumerate(signature.results.get(node, ()))}
    return results.get(index) or None


def chosen_outputs(signature: Signature, options: Options) -> list[str]:
    """Return the tensors that replace the model's outputs, if any do."""
    return list(dict.fromkeys(find_tensor(signature, name) or name for name in options.outputs))
