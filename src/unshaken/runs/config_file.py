"""Read and write the YAML files of configs and studies."""

from collections.abc import Collection
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar

import yaml

from unshaken import migrations
from unshaken.config import FORMAT, Config
from unshaken.errors import InputError

MAX_CONFIG_BYTES = 2**18
MAX_CONFIG_VALUES = 20_000  # after aliases are expanded
NO_BREAK = "\N{NO-BREAK SPACE}".encode()
TEXT, NULL, MERGE = (f"tag:yaml.org,2002:{kind}" for kind in ("str", "null", "merge"))


class _Loader(yaml.SafeLoader):
    names_under: Collection[str] = ()

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """PyYAML would silently keep the last of two keys that it reads alike, as 1 and 1.0."""
        seen = set()
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.tag == MERGE:
                continue
            if (read := self.construct_object(key)) in seen:
                line = key.start_mark.line + 1
                raise InputError(f"{key.value!r} is set again in line {line}. Keep only one.")
            seen.add(read)
            if key.value in self.names_under:
                _keep_as_written(value)
        return super().construct_mapping(node, deep)


class _TextLoader(_Loader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]


def _keep_as_written(node: yaml.Node) -> None:
    """Make YAML read a mapping's keys, a list's items, or a single value as strings."""
    if isinstance(node, yaml.MappingNode):
        names = [key for key, _ in node.value]
    elif isinstance(node, yaml.SequenceNode):
        names = node.value
    else:
        names = [node] if node.tag != NULL else []
    for name in names:
        if isinstance(name, yaml.ScalarNode) and name.tag != MERGE:
            name.tag = TEXT


def read_yaml(
    file: str | PathLike[str], as_text: bool = False, names_under: Collection[str] = ()
) -> dict[str, Any]:
    """Read a mapping of plain values, of bounded size.

    YAML reads `No` as false and `007` as 7. `as_text` keeps everything as it is written, and
    `names_under` keeps the names that stand directly under those keys.
    """
    path = Path(file)
    try:
        with path.open("rb") as stream:
            text = stream.read(MAX_CONFIG_BYTES + 1)
        if len(text) > MAX_CONFIG_BYTES:
            raise InputError(f"it is over the limit of {MAX_CONFIG_BYTES // 1024} KiB.")
        loader = (_TextLoader if as_text else _Loader)(text)
        loader.names_under = names_under
        values = loader.get_single_data()
        _check_size(values)
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error.strerror}). Check its path.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        hint = " It has no-break spaces, which YAML does not take as spaces." * (NO_BREAK in text)
        cause = " ".join(str(error).split())
        raise InputError(f"{path} is not a valid config: {cause}{hint}") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold lines of `key: value`, such as `epochs: 5`.")
    return {str(key): value for key, value in values.items()}


def read_config(file: str | PathLike[str]) -> dict[str, Any]:
    """Read the keys that a config file sets, without validating them."""
    values, path = read_yaml(file), Path(file)
    if values.get("format", FORMAT) not in range(1, FORMAT + 1):
        raise InputError(
            f"{path} has format {values['format']}, and this release reads formats up to {FORMAT}. "
            "Upgrade unshaken."
        )
    return migrations.config(values)


def as_yaml(config: Config) -> str:
    values = config.model_dump(mode="json")
    return yaml.safe_dump(values, sort_keys=False, default_flow_style=None, width=100)


def _check_size(root: object) -> None:
    pending = [root]
    for _ in range(MAX_CONFIG_VALUES):
        if not pending:
            return
        if isinstance(value := pending.pop(), dict | list):
            pending += value.values() if isinstance(value, dict) else value
    raise InputError(f"it is over the limit of {MAX_CONFIG_VALUES:,} values.")
