"""Run the code that a name such as net.py:build stands for."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from torch import nn

from unshaken.errors import InputError, unknown
from unshaken.user_code.sources import file_digest, is_users

T = TypeVar("T")

_imported: dict[str, tuple[Path, Path, str]] = {}
"""This maps each user module we imported to the folder searched, its file and its digest."""


def names_code(name: str) -> bool:
    place, _, function = name.rpartition(":")
    return bool(place) and function.isidentifier()


def portable(name: str) -> str:
    """Return the name with an absolute path, so that it is valid from any working folder."""
    place, _, function = name.rpartition(":")
    return f"{Path(place).resolve()}:{function}" if place.endswith(".py") else name


def import_object(name: str, kind: type[T]) -> T:
    """Import a `kind` object, or call a function without arguments that returns one."""
    place, _, function = name.rpartition(":")
    is_file = place.endswith(".py")
    folder = str(Path(place).resolve().parent if is_file else Path.cwd())
    _forget_outdated_modules(Path(folder))
    before = set(sys.modules)
    sys.path.insert(0, folder)  # as when Python runs a script, its neighbours can be imported
    try:
        module = _import_file(Path(place)) if is_file else _import_module(place)
        factory = getattr(module, function, None)
        if not (callable(factory) or isinstance(factory, kind)):
            public = [key for key, value in vars(module).items() if callable(value)]
            raise unknown(f"callable in {place}:", function, public)
        made = factory if isinstance(factory, kind) else _call(factory, name)
    finally:
        sys.path.remove(folder)
        _remember_modules(sys.modules.keys() - before, Path(folder))
    if not isinstance(made, kind):
        wanted = "an nn.Module" if kind is nn.Module else f"a {kind.__name__}"
        raise InputError(f"{name} returns a {type(made).__name__}. It must return {wanted}.")
    return made


def _remember_modules(names: Iterable[str], folder: Path) -> None:
    for name in names:
        file = vars(sys.modules[name]).get("__file__") if sys.modules[name] else None
        if (
            file
            and is_users(name, file)
            and Path(file).is_relative_to(folder)
            and Path(file).is_file()
        ):
            _imported[name] = (folder, Path(file), file_digest(Path(file)))


def _forget_outdated_modules(folder: Path) -> None:
    """Python would go on using a module that has changed, or another folder's of the same name."""
    if any(
        theirs != folder or not file.is_file() or file_digest(file) != digest
        for theirs, file, digest in _imported.values()
    ):
        for name, (_, file, _) in _imported.items():
            sys.modules.pop(name, None)
            with suppress(OSError):  # bytecode is dated in whole seconds, so may look current
                Path(importlib.util.cache_from_source(str(file))).unlink()
        _imported.clear()
        importlib.invalidate_caches()


def _call(factory: Any, name: str) -> object:
    try:
        inspect.signature(factory).bind()
    except TypeError:
        raise InputError(f"{name} needs arguments. Name a function that takes none.") from None
    return factory()


def _import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"unshaken_model_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"The file {path} does not exist. Check its path.")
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
