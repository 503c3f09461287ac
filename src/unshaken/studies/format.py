"""The schema of a study's YAML file, and the code that reads it."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import product
from os import PathLike, fspath
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from unshaken import attacks
from unshaken.config import Threats
from unshaken.errors import InputError, choose, unknown
from unshaken.evaluation import suites
from unshaken.runs.config_file import read_yaml
from unshaken.settings import Count, Proportion, Seed, Settings
from unshaken.threats import Threat

HERE = Path(__file__).parent
NAMES_UNDER = ("title", "tables", "rows", "columns", "published", "notes")
MOST_CELLS = 20_000
METRICS = (
    *("epoch", "lr", "temperature", "seconds", "seconds_per_epoch", "hours"),
    *("loss", "train_accuracy"),
    *(f"{live}val_{kind}_accuracy" for live in ("", "live_") for kind in ("clean", "robust")),
    *("true_class_probability", "crossed_share", "crossing_step", "probe_robust_accuracy"),
    *("clean_loss", "two_step_share", "net_epochs", "attack_level", "rollbacks"),
    "certified_share",
)

Keys = Annotated[dict[str, Any], BeforeValidator(lambda keys: {} if keys is None else keys)]
"""Config keys, plus `like`, which names the papers' recipes to start from."""
Row = Annotated[
    Keys, BeforeValidator(lambda row: {"run": row} if type(row) in (str, list) else row)
]
"""Config keys, or the folders of runs that have finished."""
OF_THE_TEST = ("data", "eps", "norm", "threats")
"""The only settings of a table that apply to its finished runs."""


class Published(Settings):
    """A value from a paper, to show beside the measured one."""

    mean: float
    deviation: float | None = None

    def __str__(self) -> str:
        return f"{self.mean:g}" + (f" ± {self.deviation:g}" if self.deviation is not None else "")


def _published(value: Any) -> Any:
    if value is None or isinstance(value, Published | Mapping):
        return value
    mean, *deviation = re.split(r"±|\+-", str(value))
    return {"mean": mean.strip(), "deviation": deviation[0].strip() if deviation else None}


def _check_metric(name: str) -> None:
    if not re.fullmatch(r"loss_[0-5]\.[05]_(share|probability)", name):
        choose("metric", name, dict.fromkeys(METRICS))


class Measure(Settings):
    """What a column measures on a run. With nothing set, it measures clean accuracy."""

    attack: str | None = None
    """A suite, or an attack as the command line names it."""
    options: dict[str, Any] = Field(default_factory=dict)
    source: dict[str, Any] | None = None
    """For a transfer attack: how its source's run differs from the row's."""
    threats: Threats = ()
    """In place of the run's own threat: one, such as l2:0.5, or a union."""
    certify: bool = False
    """Show the certified accuracy beside the attack's."""
    metric: str | None = None
    """A column of metrics.csv at the last epoch, or `seconds_per_epoch`, or `hours`."""
    masking: Count | None = None
    """The gradient-masking curves, with PGD of this many steps."""
    which: Literal["best", "last"] = "best"
    live: bool = False
    averaged: tuple[str, ...] | None = None
    """The live weights, with the averaged ones in the layers whose names start like these."""
    limit: Count | None = None
    balanced: bool = True
    """Sample the `limit` in the classes' proportions. If false, take the first images."""
    below: Proportion | None = None
    """Give the share of seeds whose accuracy is below this, in place of the mean accuracy."""

    @model_validator(mode="after")
    def _measures_one_thing(self) -> Self:
        if sum(each is not None for each in (self.attack, self.metric, self.masking)) > 1:
            raise InputError("a column takes only one of attack, metric and masking.")
        changed = self.model_dump(exclude_defaults=True).keys()
        if self.metric and (idle := changed - {"metric"}):
            raise InputError(f"a metric is read at the last epoch, so {min(idle)} does not apply.")
        if self.metric:
            _check_metric(self.metric)
        if changed & {"options", "source"} and self.attack in (None, *suites.SUITES):
            raise InputError("options and source apply only to a single attack.")
        if changed & {"threats", "certify"} and not self.attack:
            raise InputError("threats and certify need an attack, such as standard.")
        for text in self.threats:
            Threat.from_text(text)
        if self.attack:
            self.suite("" if self.source is not None else None)
        return self

    def suite(self, source: object = None) -> suites.SuiteEntry:
        assert self.attack is not None
        if self.attack in suites.SUITES:
            return self.attack
        return attacks.from_text(
            self.attack, **self.options, **({} if source is None else {"source": source})
        )


class Figure(Settings):
    """A chart to draw beside a table."""

    title: str
    metrics: tuple[str, ...] = ()
    """Columns of metrics.csv over the epochs: a colour per row, and a line style per metric."""
    loss_ranges: Literal["share", "probability"] | None = None
    """A chart per row, with a line per range of the training loss."""
    columns: tuple[str, ...] = ()
    """Columns of the table itself, each drawn as a line across the rows."""
    rows: tuple[str, ...] | None = None
    x_label: str | None = None
    """For `columns`: what the rows vary."""
    y_label: str | None = None


class Grid(Settings):
    """One table of a study. Each row is a config, whose `measure` key overrides every column."""

    settings: Keys = Field(default_factory=dict)
    rows: dict[str, Row] = Field(default_factory=dict)
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default_factory=dict)
    """Each row is repeated for every combination of these values."""
    seeds: Annotated[tuple[Seed, ...], Field(min_length=1)] = (0,)
    columns: dict[str, Annotated[Measure, BeforeValidator(lambda m: m or {})]] = Field(
        default_factory=lambda: {"Clean": Measure(), "Robust": Measure(attack="standard")}
    )
    published: dict[str, list[Annotated[Published | None, BeforeValidator(_published)]]] = Field(
        default_factory=dict
    )
    figures: tuple[Figure, ...] = ()
    notes: tuple[str, ...] = ()

    def each_row(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for name, keys in (self.rows or {"": {}}).items():
            if "run" in keys:
                shared = with_recipes(self.settings)
                kept = OF_THE_TEST[:1] if keys.keys() & OF_THE_TEST[1:] else OF_THE_TEST
                yield name, {key: shared[key] for key in kept if key in shared} | keys
                continue
            for values in product(*self.grid.values()):
                varied = dict(zip(self.grid, values, strict=True))
                words = (
                    value if isinstance(value, str) else f"{key} {value}"
                    for key, value in varied.items()
                )
                yield (
                    ", ".join(filter(None, (name, *words))) or "run",
                    with_recipes(self.settings, keys, varied),
                )

    def check(self) -> None:
        rows = max(1, len(self.rows)) * math.prod(map(len, self.grid.values()))
        if rows * len(self.seeds) * len(self.columns) > MOST_CELLS:
            raise InputError(f"A table has more than {MOST_CELLS:,} cells. Split the study.")
        if len(set(self.seeds)) < len(self.seeds):
            raise InputError("A seed is listed twice, which would count one run as two.")
        names = Counter(name for name, _ in self.each_row())
        if twice := [name for name, count in names.items() if count > 1]:
            raise InputError(f"Two rows are called {twice[0]!r}. Rename one, or vary the grid.")
        for row, values in self.published.items():
            choose("row", row, names)
            if len(values) != len(self.columns):
                raise InputError(
                    f"published: {row} needs a value, or null, for each of the columns."
                )
        for figure in self.figures:
            for metric in figure.metrics:
                _check_metric(metric)
            for column in figure.columns:
                choose("column", column, self.columns)
            for row in figure.rows or ():
                choose("row", row, names)


class Study(Settings):
    """A study's file after it has been read and checked."""

    name: str
    title: str
    tables: dict[str, Grid]
    maths: bool = False


def merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merge nested mappings, with later layers winning. A schedule's points are replaced whole."""
    whole: dict[str, Any] = {}
    for key, value in (item for layer in layers for item in layer.items()):
        old = whole.get(key)
        if key == "like":
            value = [*(old or ()), *(value if isinstance(value, list) else [value])]
        elif isinstance(old, Mapping) and isinstance(value, Mapping):
            value = value if key == "points" or "kind" in value else merged(old, value)
        whole[key] = value
    return whole


def with_recipes(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merge the layers over the recipes that `like` names, so that explicit keys win."""
    keys = merged(*layers)
    recipes = (with_recipes(choose("recipe", name, _recipes())) for name in keys.pop("like", ()))
    return merged(*recipes, keys)


def read_study(given: str | PathLike[str] | Mapping[str, Any]) -> Study:
    """Read a bundled study, a file or a mapping. Keys outside `tables` apply to every table."""
    if isinstance(given, Mapping):
        shared = _plain(given)
        name = origin = re.sub(r"\W+", "-", shared.get("title") or "").strip("-")[:60] or "study"
    else:
        path = _bundled_studies().get(str(given)) or Path(given).expanduser()
        if not path.suffix and not path.is_file():
            raise unknown("study", str(given), [*_bundled_studies(), "FILE.yaml"])
        shared, name, origin = read_yaml(path, names_under=NAMES_UNDER), path.stem, path.name
    title, maths = str(shared.pop("title", None) or name), shared.pop("maths", False)
    try:
        tables, grids = shared.pop("tables", None) or {title: {}}, {}
        if not isinstance(tables, dict) or not all(
            isinstance(own, dict) for own in tables.values()
        ):
            raise InputError("tables must map each table's name to its keys.")
        common = Grid(**shared)
        for heading, own in tables.items():
            grid = Grid(**shared | {str(key): value for key, value in own.items()})
            grids[str(heading)] = grid.but(settings=merged(common.settings, grid.settings))
            grids[str(heading)].check()
        return Study(name=name, title=title, tables=grids, maths=maths)
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None


def _plain(value: Any, are_names: bool = False) -> Any:
    """Copy a study that was written in Python into the values that its file would hold."""
    if isinstance(value, Mapping):
        return {
            str(key) if are_names else key: _plain(each, key in NAMES_UNDER and not are_names)
            for key, each in value.items()
        }
    if isinstance(value, list | tuple | range):
        return [_plain(each, are_names) for each in value]
    if isinstance(value, PathLike):
        return fspath(value)
    return str(value) if are_names and value is not None else value


def summaries() -> dict[str, str]:
    return {name: str(read_yaml(path)["title"]) for name, path in _bundled_studies().items()}


def _bundled_studies() -> dict[str, Path]:
    return {path.stem: path for path in sorted((HERE / "papers").glob("*.yaml"))}


@cache
def _recipes() -> dict[str, Any]:
    return read_yaml(HERE / "recipes.yaml")
