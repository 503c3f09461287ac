"""Expand a study into the training runs and measurements that fill its tables.

A job's key is a hash of all that decides its result, so studies in one folder share their work.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch
from torch import nn

from unshaken import __version__, user_code
from unshaken.config import Config, StudyOptions
from unshaken.data import NAMED_DATA, open_data
from unshaken.data.named import Extent
from unshaken.errors import InputError, choose, unknown
from unshaken.evaluation import suites
from unshaken.methods.method import Method
from unshaken.models import runs_code
from unshaken.models.weights import file_and_key
from unshaken.runs import RunFolder, is_run
from unshaken.runtime import isolated
from unshaken.settings import Role
from unshaken.studies.finished import finished_runs
from unshaken.studies.format import OF_THE_TEST, Grid, Measure, Study, merged, with_recipes
from unshaken.studies.scaling import scaled_config, scaled_measure
from unshaken.training.method_choice import method_of, short_name
from unshaken.user_code.sources import file_digest


@dataclass(frozen=True)
class TrainingJob:
    """One training run. `key` is the name of its folder, unless it was `finished` elsewhere."""

    key: str
    config: Config
    extent: Extent
    finished: Path | None = None

    def folder(self, runs: Path) -> Path:
        return self.finished or runs / self.key


@dataclass(frozen=True)
class MeasurementJob:
    """One column's measurement on one run. `source` is the run that a transfer attack uses."""

    key: str
    run: TrainingJob
    measure: Measure
    source: TrainingJob | None


@dataclass(frozen=True)
class TablePlan:
    """The measurements that fill one table."""

    title: str
    grid: Grid
    cells: dict[str, dict[str, list[MeasurementJob]]]
    """Indexed by row and then by column, with one job for each seed."""

    def measurements(self) -> Iterator[MeasurementJob]:
        """Yield the jobs seed by seed, so that a study that stops early fills every cell."""
        cells = [cell for row in self.cells.values() for cell in row.values()]
        return (each for of_one_seed in zip_longest(*cells) for each in of_one_seed if each)


class StudyPlan:
    """The tables that the options select from a study, and the distinct jobs that they need."""

    def __init__(self, study: Study, options: StudyOptions) -> None:
        self.study, self.options = study, options
        self.maths = study.maths or options.maths
        choose("suite", options.suite, suites.SUITES)
        suites.entries(options.suite)
        self._inspect_data, self.replaced = cache(_inspect_data), dict[str, str]()
        self._file_hash = cache(_file_hash)
        grids = study.tables.values()
        rows = [name for grid in grids for name, _ in grid.each_row()]
        columns = [name for grid in grids for name in grid.columns]
        for name in options.only:
            if name.casefold() not in map(str.casefold, known := [*study.tables, *rows, *columns]):
                raise unknown("table, row or column", name, dict.fromkeys(known))
        self._rows, self._columns = self._wanted(rows), self._wanted(columns)
        tables = (self._plan_table(title) for title in self._wanted([*study.tables]))
        self.tables = [table_plan for table_plan in tables if any(table_plan.cells.values())]
        if not self.tables:
            raise InputError("No table has those rows and columns together.")
        if unused := sorted(options.data.keys() - {"*", *self.replaced}):
            raise InputError(f"These tables do not use {unused[0]}, so it cannot be replaced.")
        every = (each for table_plan in self.tables for each in table_plan.measurements())
        self.measurements = list({each.key: each for each in every}.values())
        needed = (run for each in self.measurements for run in (each.source, each.run) if run)
        self.trainings = list({run.key: run for run in needed if not run.finished}.values())

    def _wanted(self, names: Sequence[str]) -> list[str]:
        only = {name.casefold() for name in self.options.only}
        return [name for name in names if name.casefold() in only] or list(names)

    def _plan_table(self, title: str) -> TablePlan:
        grid, cells = self.study.tables[title], {}
        columns = {name: each for name, each in grid.columns.items() if name in self._columns}
        for row, keys in grid.each_row():
            if row in self._rows:
                try:
                    runs = self._runs(keys, grid.seeds)[: self.options.seeds]
                    cells[row] = {
                        name: [self._measurement(keys, measure, run) for run in runs]
                        for name, measure in columns.items()
                    }
                except InputError as error:
                    raise InputError(f"{self.study.name}, row {row}: {error}") from None
        return TablePlan(title, grid, cells)

    def _runs(self, row: Mapping[str, Any], seeds: Sequence[int]) -> list[TrainingJob]:
        if not isinstance(row.get("measure") or {}, Mapping) or "seed" in row:
            raise InputError("measure must be a mapping, and seeds go under the study's `seeds`.")
        keys = {key: value for key, value in row.items() if key != "measure"}
        if "run" in keys:
            return [self._finished(*each) for each in finished_runs(keys)]
        return [self._training(keys, seed) for seed in seeds[: self.options.seeds]]

    def _measurement(
        self, row: Mapping[str, Any], measure: Measure, run: TrainingJob
    ) -> MeasurementJob:
        changes, options, source = row.get("measure") or {}, self.options, None
        measure = Measure(**merged(dict(measure), {} if measure.metric else changes))
        if measure.source is not None:  # from scratch, with none of the row's own method
            keys = run.config.model_dump(exclude_defaults=True) if run.finished else row
            kept = {key: keys[key] for key in Config.about(Role.OF_DATA) if key in keys}
            source = self._training(with_recipes(kept, measure.source), run.config.seed)
        measure = scaled_measure(measure, run.extent, options.scale)
        if options.limit and (measure.attack or measure.masking):
            measure = measure.but(limit=min(options.limit, measure.limit or options.limit))
        if measure.attack == "standard":
            measure = measure.but(attack=options.suite)
        identity = measure.model_dump(exclude_defaults=True, exclude={"source", "below"})
        return MeasurementJob(
            f"{run.key}-{_hash(identity, source and source.key)}", run, measure, source
        )

    def _replacement(self, named: str) -> str:
        data = self.options.data.get(named, self.options.data.get("*", named))
        if data != named:
            self.replaced[named] = data
        return data

    def _finished(self, run: RunFolder, config: Config) -> TrainingJob:
        config = config.but(data=self._replacement(config.data), device=self.options.device)
        extent, fingerprint = self._inspect_data(config.data)
        weights = [file_digest(run.weights(which)) for which in ("best", "last")]
        tested = config.model_dump(include={*OF_THE_TEST} - {"data"})
        code = self._file_hash(config.model, nn.Module) if runs_code(str(config.model)) else None
        digest = _hash(__version__, tested, fingerprint, weights, code, run.history())
        return TrainingJob(f"finished-{digest}", config, extent, run.path)

    def _training(self, keys: Mapping[str, Any], seed: int) -> TrainingJob:
        config = Config(**{"device": self.options.device, **keys, "seed": seed})
        data = self._replacement(named := config.data)
        extent, fingerprint = self._inspect_data(data)
        has_threat = config.eps is not None or bool(config.threats)
        if not has_threat and named in NAMED_DATA:
            config = config.but(eps=NAMED_DATA[named].usual["eps"].get(config.norm))
        config = scaled_config(config.but(data=data), extent, self.options.scale)
        if config.eps is None and not has_threat:
            open_data(data).threat(None, config.norm)
        if self.options.device != "auto":
            config = config.but(device=self.options.device)
        identity = config.model_dump(
            exclude_defaults=True, exclude={*Config.about(Role.NO_EFFECT), "parts"}
        )
        method = method_of(config).model_dump(mode="json")
        others = [
            self._inspect_data(d)[1] for d in (config.val, config.extra) if isinstance(d, str)
        ]
        networks = config.model, config.weights, config.teacher, config.teacher_weights
        files = [self._file_hash(name, nn.Module) for name in networks]
        files.append(self._file_hash(config.method, Method))
        digest = _hash(__version__, identity, method, fingerprint, others, files)
        words = re.sub(r"[^\w.-]+", "-", f"{Path(named).stem}-{short_name(config.method)}")[
            :60
        ].lstrip(".-")
        return TrainingJob(f"{words}-seed{seed}-{digest}", config, extent)


def _inspect_data(data: str) -> tuple[Extent, str]:
    """Return the data's size and a fingerprint of it. A named data set need not be downloaded."""
    if (name := data.partition(":")[0]) in NAMED_DATA:
        return NAMED_DATA[name].extent, data
    source = open_data(data)
    splits = {split: source.first_of(split) for split in sorted(source.splits)}
    training = splits.get("train") or splits.get("all") or source.testing()
    tests = len(splits.get("test") or splits.get("val") or ()) or len(training) // 10
    extent = Extent(len(training), tests, training.shape, int(training.labels.max()) + 1)
    return extent, "".join(images.digest() for images in splits.values())


def _file_hash(name: str | None, kind: type) -> str | None:
    """Hash a model's code or weights, so that results are not reused after they change."""
    (path, _), place = file_and_key(name or ""), (name or "").rpartition(":")[0]
    if name and is_run(name):
        path = RunFolder(name).weights("best")
    elif place == "hf" and (folder := Path(str(name).removeprefix("hf:"))).is_dir():
        return _hash([file_digest(file) for file in sorted(folder.iterdir()) if file.is_file()])
    elif name and place and runs_code(name) and (path.suffix == ".py" or not path.is_file()):
        with isolated(0, torch.device("cpu")):
            return user_code.fingerprint(name, kind)
    return file_digest(path) if path.is_file() else None


def _hash(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:10]
