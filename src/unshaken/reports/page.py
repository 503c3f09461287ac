"""The entry point `report`, which writes a page about one or more runs or evaluations."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

from unshaken.errors import InputError, choose
from unshaken.reports import charts, html, seeds
from unshaken.reports.entries import Entry, read_entries
from unshaken.reports.tables import Table
from unshaken.runs import files

REPORT = "report.html"
MOST_ENTRIES = 100


def report(
    folder: str | PathLike[str],
    *others: str | PathLike[str],
    out: str | PathLike[str] | None = None,
    overwrite: bool = False,
) -> Path:
    """Write a report on a run or an evaluation, or compare several, and return the file's path.

    By default, `out` is report.html inside a single folder, or compare.html for several. If it ends
    in .md, .tex or .csv, only the verdicts are written. Runs that differ only in their seed are
    averaged too.
    """
    folders = [Path(each).expanduser() for each in (folder, *others)]
    if len(folders) > MOST_ENTRIES:
        raise InputError(f"A page compares at most {MOST_ENTRIES} folders, not {len(folders)}.")
    usual = Path("compare.html") if others else folders[0] / REPORT
    path = usual if out is None else Path(out).expanduser()
    kind = path.suffix.lower()
    choose("report format", kind, dict.fromkeys((".html", ".md", ".tex", ".csv")))
    if path.exists() and not (overwrite or path == folders[0] / REPORT or html.is_ours(path)):
        raise InputError(f"{path} already exists. Choose another name, or add --overwrite.")
    entries = read_entries(folders)
    groups, table = seeds.grouped(entries), _verdicts(entries)
    repeated = any(len(group.entries) > 1 and group.entries[0].verdict for group in groups)
    tables = [replace(seeds.means(groups), notes=[seeds.NOTE, *_differences(entries)])] * repeated
    tables.append(table)
    path.parent.mkdir(parents=True, exist_ok=True)
    if kind == ".csv":
        cells = [*_records(table, entries, groups if repeated else ())]
        files.write_csv(path, cells, cells[0])
    elif kind == ".html":
        files.write(path, _page(entries, groups, tables))
    else:
        written = Table.as_markdown if kind == ".md" else Table.as_latex
        files.write(path, "\n".join(map(written, tables)))
    return path


def _records(
    verdicts: Table, entries: Sequence[Entry], groups: Sequence[seeds.Group]
) -> Iterator[dict[str, object]]:
    for row, entry in zip(verdicts.rows, entries, strict=True):
        record: dict[str, object] = dict(zip(verdicts.headings, row, strict=True))
        record["Findings"] = " ".join(entry.findings)
        for group in (each for each in groups if any(e is entry for e in each.entries)):
            record["Seeds"] = len(group.entries)
            record |= {f"{name}, mean": group.mean(key) for name, key in seeds.FIGURES.items()}
        yield record


def _page(entries: Sequence[Entry], groups: Sequence[seeds.Group], tables: Sequence[Table]) -> str:
    return html.render(
        "report",
        entries=entries,
        tables=tables,
        verdict_charts=list(charts.verdict_charts(entries)),
        training_charts=list(charts.training_charts(groups)),
        best_and_last=_best_and_last(entries),
    )


def _verdicts(entries: Sequence[Entry]) -> Table:
    def cells(entry: Entry) -> list[str]:
        if not (verdict := entry.verdict):
            return ["no verdict", *[""] * 5]
        robust, clean = (f"{verdict[key]:.1%}" for key in ("robust_accuracy", "clean_accuracy"))
        interval = "{:.1%} to {:.1%}".format(*verdict["interval"])
        return [robust, interval, clean, str(entry.threat), verdict["suite"], str(verdict["count"])]

    headings = ["Name", "Robust", "95% interval", "Clean", "Threat", "Suite", "Images", "Method"]
    rows = [[e.name, *cells(e), e.method] for e in entries]
    proven = [(e.verdict or {}).get("certified_accuracy") for e in entries]
    if any(share is not None for share in proven):
        headings.insert(1, "Certified")
        for row, share in zip(rows, proven, strict=True):
            row.insert(1, "" if share is None else f"{share:.1%}")
    findings = (f"{entry.name}: {finding}" for entry in entries for finding in entry.findings)
    return Table("Verdicts", headings, rows, [*_differences(entries), *findings])


def _differences(entries: Sequence[Entry]) -> Iterator[str]:
    verdicts = [entry.verdict for entry in entries if entry.verdict]
    conditions = {
        "test images": {verdict["data"]["sha256"] for verdict in verdicts},
        "threats": {entry.threat for entry in entries if entry.verdict},
        "suites": {verdict["suite"] for verdict in verdicts},
    }
    if differing := [name for name, values in conditions.items() if len(values) > 1]:
        yield f"Not comparable: these figures come from different {' and '.join(differing)}."


def _best_and_last(entries: Sequence[Entry]) -> Table:
    def cells(row: dict[str, float]) -> list[str]:
        shares = (f"{row[f'val_{kind}_accuracy']:.1%}" for kind in ("clean", "robust"))
        return [f"{row['epoch']:g}", *shares]

    rows = [[e.name, *cells(e.best_row), *cells(e.history[-1])] for e in entries if e.best_row]
    headings = ("Name", "Best epoch", "Clean", "Robust", "Last epoch", "Clean", "Robust")
    return Table("Best against last", headings, rows)
