"""Models named as `file.py:callable` or `package.module:callable`. Opening one runs its code."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from torch import nn

from unshaken.errors import InputError, unknown


def names_code(name: str) -> bool:
    place, _, function = name.rpartition(":")
    return bool(place) and function.isidentifier()


def import_model(name: str) -> nn.Module:
    place, _, function = name.rpartition(":")
    is_file = place.endswith(".py")
    folder = str(Path(place).resolve().parent if is_file else Path.cwd())
    sys.path.insert(0, folder)  # as when Python runs a script, its neighbours can be imported
    try:
        module = _import_file(Path(place)) if is_file else _import_module(place)
        if not callable(factory := getattr(module, function, None)):
            public = [key for key, value in vars(module).items() if callable(value)]
            raise unknown(f"callable in {place}:", function, public)
        model = factory if isinstance(factory, nn.Module) else _call(factory, name)
    finally:
        sys.path.remove(folder)
    if not isinstance(model, nn.Module):
        raise InputError(f"{name} returns a {type(model).__name__}. It must return an nn.Module.")
    return model


def _call(factory: Callable[..., object], name: str) -> object:
    try:
        inspect.signature(factory).bind()
    except TypeError:
        raise InputError(f"{name} needs arguments. Name a function that takes none.") from None
    return factory()


def _import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"unshaken_model_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"The model file {path} does not exist. Check its path.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except (ModuleNotFoundError, TypeError) as error:
        raise InputError(
            f"Cannot import {name!r} ({error}). Install it, or check its name."
        ) from None
