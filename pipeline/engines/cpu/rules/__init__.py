"""The fusion rules, one family to a module."""

import pkgutil
from importlib import import_module

from graphkiln.pipeline.engines.rule import RULES

for _module in pkgutil.iter_modules(__path__, f"{__name__}."):
    import_module(_module.name)

__all__ = ["RULES"]
