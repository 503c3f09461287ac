"""Threat models. Each norm has a module in this package, and is registered on import."""

from importlib import import_module
from pkgutil import iter_modules

from unshaken.threats.norm import NORMS, Norm, per_image, unit_length
from unshaken.threats.threat import Region, Threat

__all__ = ["NORMS", "Norm", "Region", "Threat", "per_image", "unit_length"]

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
