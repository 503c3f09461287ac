"""Run the code that a name such as net.py:build stands for."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, cast

from torch import nn

from unshaken.errors import InputError, unknown
from unshaken.user_code.sources import Sources, file_digest, file_of, is_users
from unshaken.user_code.watching import watching

T = TypeVar("T")

_imported: dict[Path, tuple[Path, str]] = {}
"""This maps the file of each user module we imported to the folder searched and its digest."""
_added_to_path: list[str] = []


def names_code(name: str) -> bool:
    place, _, function = name.rpartition(":")
    return bool(place) and function.isidentifier()


def portable(name: str) -> str:
    """Return the name with an absolute path, so that it is valid from any working folder."""
    return f"{file}:{name.rpartition(':')[2]}" if (file := file_of(name)) else name


def import_object(name: str, kind: type[T], serves: Callable[[Any], bool] = lambda _: False) -> T:
    """Import a `kind` object, or call a function without arguments that returns one.

    Whatever `serves` in its place is accepted too.
    """
    place, _, function = name.rpartition(":")
    folder = file.parent if (file := file_of(name)) else Path.cwd()
    _forget_outdated_modules(folder)
    before, search = set(sys.modules), set(sys.path)
    sys.path.insert(0, str(folder))  # as when Python runs a script, its neighbours can be imported
    try:
        module = _import_file(file) if file else _import_module(place)
        factory = getattr(module, function, None)
        if not (callable(factory) or isinstance(factory, kind)):
            public = [key for key, value in vars(module).items() if callable(value)]
            raise unknown(f"callable in {place}:", function, public)
        made = factory if isinstance(factory, kind) or serves(factory) else _call(factory, name)
    finally:
        sys.path.remove(str(folder))
        _added_to_path.extend(entry for entry in sys.path if entry not in search)
        _remember(_module_files(sys.modules.keys() - before).values(), folder)
    if not (isinstance(made, kind) or serves(made)):
        wanted = "an nn.Module" if kind is nn.Module else f"a {kind.__name__}"
        raise InputError(f"{name} returns a {type(made).__name__}. It must return {wanted}.")
    return cast(T, made)


def fingerprint(name: str, kind: type) -> str:
    """Build the object once, and hash all that its code ran, read, or may import later."""
    forget_modules()  # a module that is loaded already would not read its files again
    callers = set(_module_files(sys.modules).values())
    with watching() as used, suppress(Exception):  # the job that needs the object reports this
        import_object(name, kind)
    sources = Sources(name, used)
    _remember(sources.files.keys() - callers, sources.folder)
    return sources.digest()


def forget_modules() -> None:
    """Make the next import start afresh, whatever other code of the user's ran before it."""
    _unload(_imported)
    sys.path[:] = [entry for entry in sys.path if entry not in _added_to_path]
    _added_to_path.clear()


def _module_files(names: Iterable[str]) -> dict[str, Path]:
    files = {name: getattr(sys.modules[name], "__dict__", {}).get("__file__") for name in [*names]}
    return {
        name: Path(file).resolve()
        for name, file in files.items()
        if isinstance(file, str) and is_users(file)
    }


def _remember(files: Iterable[Path], folder: Path) -> None:
    for file in files:
        if file.suffix == ".py" and file.is_file():
            _imported[file] = (folder, file_digest(file))


def _forget_outdated_modules(folder: Path) -> None:
    """Python would go on using a module that has changed, or another folder's of the same name."""
    changed = [f for f, (_, was) in _imported.items() if not f.is_file() or file_digest(f) != was]
    if changed:
        forget_modules()
    for file in changed:
        del _imported[file]
        with suppress(OSError):  # bytecode is dated in whole seconds, so may look current
            Path(importlib.util.cache_from_source(str(file))).unlink()
    _unload({f for f, (home, _) in _imported.items() if home != folder and home in f.parents})


def _unload(files: Collection[Path]) -> None:
    if not files:
        return
    for name, file in _module_files(sys.modules).items():
        if file in files:
            module, (package, _, child) = sys.modules.pop(name), name.rpartition(".")
            # A folder without __init__.py stays loaded, and would hand out the old module.
            if getattr(sys.modules.get(package), "__dict__", {}).get(child) is module:
                delattr(sys.modules[package], child)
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
