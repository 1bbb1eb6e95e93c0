"""Asks amx.c whether this process can use the tile unit."""

from graphkiln.pipeline.engines.cpu.library import link_model
from graphkiln.pipeline.engines.cpu.targets import Target
from graphkiln.runtime.native import load_library, unload_library
from graphkiln.store import Store

_QUESTION = '#include "amx.h"\nKILN_EXPORT int usable(void) { return kiln_amx_usable(); }'


def can_use_tiles(target: Target, store: Store) -> bool:
    """The target must run here."""
    library = load_library(link_model(_QUESTION, target, store))
    try:
        return bool(library.usable())
    finally:
        unload_library(library)
