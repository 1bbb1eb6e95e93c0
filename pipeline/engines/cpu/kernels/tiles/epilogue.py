"""The Python side of epilogue.h."""

from graphkiln.pipeline.codegen.ir import Field
from graphkiln.pipeline.ops.epilogues import Epilogue


def epilogue_fields(epilogue: Epilogue, prefix: str = "epilogue.") -> dict[str, Field]:
    """Return the scalar members of `kiln_epilogue` that are not zero."""
    return {
        prefix + name: value if isinstance(value, float) else int(value)
        for name, value in vars(epilogue).items()
        if value
    }
