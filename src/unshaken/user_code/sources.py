"""Find the files that a user's code consists of, including those that it needs only later."""

import ast
import hashlib
import os
import site
import sys
import sysconfig
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path

# A file of these kinds that the code names may be read later, or by a library's compiled code.
READ_BY_CODE = (
    *(".py", ".yaml", ".yml", ".json", ".toml"),
    *(".pt", ".pth", ".safetensors", ".ckpt", ".npy", ".npz"),
)


class Sources:
    """This finds the file of FILE.py:CALLABLE or PACKAGE.MODULE:CALLABLE, and its imports."""

    def __init__(self, name: str, used: Iterable[Path] = ()) -> None:
        """`used` are the files that the code was seen to run or read."""
        place, file = name.rpartition(":")[0], file_of(name)
        self.folder = file.parent if file else Path.cwd()
        self.files: dict[Path, None] = {}
        self.libraries: set[str] = set()
        """Installed packages are identified by their versions, not their files."""
        if file:
            self._read(file)
        else:
            self._follow(place, [str(self.folder), *sys.path])
        for path in sorted(used):
            self._read(path)

    def digest(self) -> str:
        """Hash the files' contents and the library versions, but no paths."""
        owners = _distributions() if self.libraries else {}
        names = sorted({owner for name in self.libraries for owner in owners.get(name, ())})
        parts = [*map(file_digest, self.files), *(f"{n} {metadata.version(n)}" for n in names)]
        return hashlib.sha256(" ".join(parts).encode()).hexdigest()

    def code_digest(self) -> str:
        """Hash only the Python code, ignoring its comments and layout."""
        trees = (ast.parse(path.read_bytes()) for path in self.files if path.suffix == ".py")
        return hashlib.sha256("\n".join(map(ast.unparse, trees)).encode()).hexdigest()

    def _follow(self, module: str, search: list[str]) -> None:
        top = module.partition(".")[0]
        for part in module.split("."):
            if top == "unshaken" or (spec := PathFinder.find_spec(part, search)) is None:
                return
            search = list(spec.submodule_search_locations or ())
            if _is_installed(spec.origin or search[0]):
                # PyTorch runs our own networks too, and its version is not part of their identity.
                self.libraries |= {top} - {"torch", *sys.stdlib_module_names}
                return
            if spec.origin:
                self._read(Path(spec.origin))

    def _read(self, path: Path) -> None:
        if not path.is_file() or (path := path.resolve()) in self.files:
            return
        self.files[path] = None
        with suppress(SyntaxError, ValueError):  # importing it will say so
            for node in ast.walk(ast.parse(path.read_bytes())) if path.suffix == ".py" else ():
                self._visit(node, path)

    def _visit(self, node: ast.AST, path: Path) -> None:
        beside = [str(self.folder), str(path.parent)]
        if isinstance(node, ast.Import):
            for name in node.names:
                self._follow(name.name, [*beside, *sys.path])
        elif isinstance(node, ast.ImportFrom):
            search = [str(path.parents[node.level - 1])] if node.level else [*beside, *sys.path]
            for name in node.names:  # each may be a module too
                self._follow(".".join(filter(None, (node.module, name.name))), search)
        elif (text := _spelt(node)).endswith(READ_BY_CODE):
            for folder in path.parent, Path.cwd():
                with suppress(OSError, RuntimeError):
                    self._read(folder / Path(text).expanduser())
        elif isinstance(node, ast.Constant) and all(map(str.isidentifier, text.split("."))):
            self._follow(text, beside)  # as importlib takes it


def _spelt(node: ast.AST) -> str:
    """Return a string, or the strings of `a / "b" / "c"` or `join(a, "b", "c")` as one path."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return node.value
    parts = node.args if isinstance(node, ast.Call) else []
    if isinstance(node, ast.BinOp):
        parts = [node.left, node.right]
    return "/".join(filter(None, map(_spelt, parts)))


def file_of(name: str) -> Path | None:
    """Return the absolute path in FILE.py:CALLABLE, or None for any other name."""
    place = name.rpartition(":")[0]
    return Path(place).expanduser().resolve() if place.endswith(".py") else None


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_users(file: str) -> bool:
    """Tell the user's files from ours, the libraries', the kernel's, and `<string>`."""
    ours = f"{Path(__file__).parents[1]}{os.sep}"
    return not (file.startswith(("<", "/proc/", "/sys/", ours)) or _is_installed(file))


def _is_installed(path: str) -> bool:
    return os.path.normpath(path).startswith(_library_folders())


@cache
def _library_folders() -> tuple[str, ...]:
    folders = sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()
    return tuple(f"{Path(folder)}{os.sep}" for folder in folders)


_distributions = cache(metadata.packages_distributions)
