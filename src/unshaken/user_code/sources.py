"""Find the files that a user's code consists of, without running it."""

import ast
import hashlib
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path

# A file of these kinds that the code names in a string may decide what it builds.
READ_BY_CODE = (
    *(".py", ".yaml", ".yml", ".json", ".toml"),
    *(".pt", ".pth", ".safetensors", ".ckpt", ".npy", ".npz"),
)


class Sources:
    """This finds the file of FILE.py:CALLABLE or PACKAGE.MODULE:CALLABLE, and its imports."""

    def __init__(self, name: str) -> None:
        place = name.rpartition(":")[0]
        is_file = place.endswith(".py")
        self.folder = Path(place).resolve().parent if is_file else Path.cwd()
        self.files: dict[Path, None] = {}
        self.libraries: set[str] = set()
        """Installed packages are identified by their versions, not their files."""
        if is_file:
            self._read(Path(place).resolve())
        else:
            self._follow(place, [str(self.folder), *sys.path])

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
        if path in self.files or not path.is_file():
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
        elif isinstance(node, ast.Constant) and isinstance(text := node.value, str):
            if text.endswith(READ_BY_CODE):
                for folder in path.parent, Path.cwd():
                    with suppress(OSError):
                        self._read((folder / text).resolve())
            elif all(map(str.isidentifier, text.split("."))):  # as importlib takes it
                self._follow(text, beside)


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_users(module: str, file: str) -> bool:
    return module.partition(".")[0] != "unshaken" and not _is_installed(file)


def _is_installed(path: str) -> bool:
    return any(Path(path).is_relative_to(folder) for folder in _library_folders())


def _library_folders() -> Iterator[str]:
    yield from (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())


_distributions = cache(metadata.packages_distributions)
