"""The entry point `reproduce`, which plans a study, runs it and writes its tables."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from filelock import FileLock

from unshaken.config import StudyOptions
from unshaken.distributed import World, join_world
from unshaken.errors import InputError
from unshaken.progress import Display, duration
from unshaken.reports import html
from unshaken.reports.tables import markdown_text
from unshaken.runs import files
from unshaken.settings import with_keywords
from unshaken.studies import scaling
from unshaken.studies.estimate import TimeEstimator
from unshaken.studies.format import read_study
from unshaken.studies.outputs import Outputs
from unshaken.studies.results import LEGEND, Results
from unshaken.studies.runner import StudyRunner
from unshaken.studies.study_plan import StudyPlan


@dataclass(frozen=True)
class Outcome:
    """The result of `reproduce`. After a dry run, it holds only the plan and the estimated time."""

    plan: str
    estimated_seconds: float
    cells: list[dict[str, Any]] = field(default_factory=list)
    """The rows of the CSV file."""
    markdown: str = ""
    files: list[str] = field(default_factory=list)
    figures: list[str] = field(default_factory=list)
    """Each figure as SVG and PDF, and its caption in LaTeX."""
    failures: dict[str, str] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def __str__(self) -> str:
        return self.markdown.rstrip() or self.plan


@with_keywords(StudyOptions)
def reproduce(
    study: str | PathLike[str] | Mapping[str, Any],
    *,
    out: str | PathLike[str] = "runs/studies",
    dry_run: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Outcome:
    """Fill in a study's tables, and write them to `out` as HTML, Markdown, CSV and LaTeX.

    `study` is a bundled study's name, a YAML file, or a dict of the same keys. Finished work in
    `out` is reused, and interrupted work is continued. A cell that fails is marked and the rest go
    on. `data` maps the study's data names, or "*" for all, to other data.
    """
    options = StudyOptions(**StudyOptions.take(settings))
    study_plan = StudyPlan(read_study(study), options)
    world, folder = join_world(), Path(out).expanduser()
    runner = StudyRunner(folder, world, display := Display(progress and world.is_leader))
    outputs = world.on_leader(lambda: Outputs(folder, study_plan.study.name, options))
    world.on_leader(lambda: _check_free(outputs))
    plan, seconds = _describe_plan(study_plan, runner, world)
    if dry_run:
        return Outcome(plan, seconds)
    display.say(plan)
    write = partial(_write, study_plan, runner, outputs)
    runner.run(study_plan, lambda: world.on_leader(lambda: write(charts=False)))
    written = world.on_leader(lambda: write(charts=True))
    display.say(f"Tables and figures: {outputs.stem}.html")
    return Outcome(plan, seconds, *written, runner.failures)


def _describe_plan(study_plan: StudyPlan, runner: StudyRunner, world: World) -> tuple[str, float]:
    estimator = TimeEstimator(device := world.device(study_plan.options.device))
    jobs = [job for job in study_plan.measurements if runner.result(job) is None]
    needed = {run.key for job in jobs for run in (job.run, job.source) if run}
    runs = [run for run in study_plan.trainings if run.key in needed and not runner.is_trained(run)]
    untimed = 0

    def timed(estimate: Callable[[Any], float], work: Any) -> float:
        nonlocal untimed
        with suppress(InputError, RuntimeError):  # the job reports the error when it runs
            return estimate(work)
        untimed += 1
        return 0

    seconds = sum(timed(estimator.training, run) for run in runs)
    seconds = (seconds + sum(timed(estimator.measuring, job) for job in jobs)) / world.size
    lines = [study_plan.study.title]
    for table_plan in study_plan.tables:
        columns = next(iter(table_plan.cells.values()))
        lines += [f"  {table_plan.title}"] if len(study_plan.study.tables) > 1 else []
        lines += [f"    rows: {'; '.join(table_plan.cells)}", f"    columns: {'; '.join(columns)}"]
        configs = [job.run.config for job in table_plan.measurements()]
        for key in "data", "model":
            lines += [
                f"    {key}: {'; '.join(dict.fromkeys(str(getattr(c, key)) for c in configs))}"
            ]
        seeds = {len(jobs) for row in table_plan.cells.values() for jobs in row.values()}
        lines += [f"    seeds: {' or '.join(map(str, sorted(seeds)))}"]
    lines += [scaling.description(study_plan.options.scale)] if study_plan.options.scale < 1 else []
    lines += [
        f"To do: {len(runs)} of {len(study_plan.trainings)} training runs, and {len(jobs)} of "
        f"{len(study_plan.measurements)} measurements.",
        f"Estimated time: roughly {duration(seconds)} on this machine ({device.type})"
        + (f", without {untimed} jobs that could not be timed." if untimed else "."),
    ]
    return "\n".join(lines), seconds


def _check_free(outputs: Outputs) -> None:
    """Check the output files under the lock, since another machine may be writing them."""
    shared = outputs.stem.parent / files.LOCK
    with FileLock(shared) if shared.exists() else nullcontext():
        outputs.check_free()


def _write(
    study_plan: StudyPlan, runner: StudyRunner, outputs: Outputs, charts: bool
) -> tuple[list[dict[str, Any]], str, list[str], list[str]]:
    outputs.stem.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(outputs.stem.parent / files.LOCK):
        results = [Results(table_plan, study_plan, runner) for table_plan in study_plan.tables]
        tables, title = [each.table() for each in results], study_plan.study.title
        sections = [
            (table, each.charts() if charts else [])
            for table, each in zip(tables, results, strict=True)
        ]
        heading = [f"# {markdown_text(title)}\n"] if len(study_plan.study.tables) > 1 else []
        texts = {
            ".html": html.render("study", title=title, legend=LEGEND, sections=sections),
            ".md": "\n".join([*heading, *(table.as_markdown() for table in tables), LEGEND + "\n"]),
            ".tex": "\n".join(replace(t, notes=[LEGEND, *t.notes]).as_latex() for t in tables),
        }
        records = [record for each in results for record in each.records()]
        texts[".csv"] = files.csv_text(records, records[0])
        drawn = [chart for _, of_table in sections for chart in of_table]
        figures = outputs.write(texts, drawn if charts else None)
    return records, texts[".md"], [*map(str, outputs.paths.values())], [*map(str, figures)]
