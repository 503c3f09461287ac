"""The settings of a run, and the YAML that holds them."""

from collections.abc import Collection
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import yaml
from pydantic import BeforeValidator, Field, model_validator

from unshaken import migrations
from unshaken.data import ImageSize
from unshaken.errors import InputError
from unshaken.models.spec import Deviation, Mean
from unshaken.settings import Count, Positive, Proportion, Seed, Settings
from unshaken.threat import parse_eps

FORMAT = 3
FROM_PYTHON = "<python object>"  # stands in a saved config for what no name can open again
MAX_CONFIG_BYTES = 2**18
MAX_CONFIG_VALUES = 20_000  # after aliases are expanded
TEXT, NULL, MERGE = (f"tag:yaml.org,2002:{kind}" for kind in ("str", "null", "merge"))

HoldOut = Annotated[Count | Annotated[float, Field(gt=0, lt=1)], Field(union_mode="left_to_right")]
"""A number of images, or a share of them."""


class Phase(Settings):
    """From `start`, a share of the run, training uses these sizes."""

    start: Proportion
    image_size: ImageSize | None = None
    batch_size: Count | None = None
    shrink: Count | None = None
    """Before a random resized crop, reduce each picture's shorter side to this."""


class Config(Settings):
    """None means "choose for me"."""

    format: Literal[1, 2, 3] = 3
    model: str | None = None
    activation: str | None = None
    weights: str | None = None
    mean: Mean | None = None
    std: Deviation | None = None
    data: str = "sample"
    image_size: ImageSize | None = None
    limit: Annotated[Count, Field(ge=4)] | None = None
    val: HoldOut | str | None = Field(None, union_mode="left_to_right")
    test: HoldOut | None = None
    augment: str | None = None
    eps: Annotated[float, BeforeValidator(parse_eps)] | None = None
    norm: str = "linf"
    method: str = "fast"
    epochs: Count | None = None
    minutes: Positive | None = None
    batch_size: Count | None = None
    micro_batch_size: Annotated[Count, Field(ge=2)] | None = None
    phases: tuple[Phase, ...] | None = None
    lr: Positive | None = None
    select_on: Literal["val", "test"] = "val"
    seed: Seed = 0
    device: str = "auto"
    precision: str = "auto"
    accelerate: Literal["auto", "compile", "never"] = "auto"
    suite: str = "standard"
    checkpoint_minutes: Positive = 5.0
    tensorboard: bool = False
    parts: dict[str, Any] = Field(default_factory=dict)
    """Changes to the method's parts. A saved config spells all of them out."""

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if self.epochs and self.minutes:
            raise InputError("epochs and minutes both set the run's length. Give only one.")
        starts = [phase.start for phase in self.phases or ()]
        if starts != sorted(set(starts)):
            raise InputError("Each of the phases must start after the one before it.")
        return self

    def as_yaml(self) -> str:
        return yaml.safe_dump(
            self.model_dump(mode="json"), sort_keys=False, default_flow_style=None, width=100
        )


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
    """A mapping's keys, a list's items, or a lone value."""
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
    """A mapping of plain values, of bounded size.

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
        raise InputError(f"{path} is not a valid config: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold lines of `key: value`, such as `epochs: 5`.")
    return {str(key): value for key, value in values.items()}


def read_config(file: str | PathLike[str]) -> dict[str, Any]:
    """The keys that a config file sets, not yet validated."""
    values, path = read_yaml(file), Path(file)
    if values.get("format", FORMAT) not in range(1, FORMAT + 1):
        raise InputError(
            f"{path} has format {values['format']}, and this release reads formats up to {FORMAT}. "
            "Upgrade unshaken."
        )
    return migrations.config(values)


def _check_size(root: object) -> None:
    pending = [root]
    for _ in range(MAX_CONFIG_VALUES):
        if not pending:
            return
        if isinstance(value := pending.pop(), dict | list):
            pending += value.values() if isinstance(value, dict) else value
    raise InputError(f"it is over the limit of {MAX_CONFIG_VALUES:,} values.")
