"""Group the runs that differ only in their seed, and average their verdicts."""

import json
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from string import digits

from unshaken.config import FROM_PYTHON, Config
from unshaken.reports.entries import Entry
from unshaken.reports.tables import Table
from unshaken.settings import Role

FIGURES = {
    "Certified": "certified_accuracy",
    "Robust": "robust_accuracy",
    "Clean": "clean_accuracy",
}
NOTE = "Each figure is the mean ± the standard deviation over the seeds."


@dataclass(frozen=True)
class Group:
    """The same experiment with one or more seeds."""

    entries: list[Entry]

    @property
    def name(self) -> str:
        """Shorten run0 and run1 to run{0,1}."""
        names = [entry.name for entry in self.entries]
        stem = names[0].rstrip(digits)
        ends = [name.removeprefix(stem) for name in names]
        numbered = len(names) > 1 and all(end.isdigit() for end in ends)
        return f"{stem}{{{','.join(ends)}}}" if numbered else ", ".join(names)

    def mean(self, key: str) -> str:
        stated = ((entry.verdict or {}).get(key) for entry in self.entries)
        shares = [share for share in stated if share is not None]
        spread = f" ± {100 * statistics.stdev(shares):.1f}" if len(shares) > 1 else ""
        return f"{statistics.fmean(shares):.1%}{spread}" if shares else ""


def grouped(entries: Sequence[Entry]) -> list[Group]:
    groups: dict[tuple[str, int], Group] = {}
    repeats: Counter[tuple[str, int]] = Counter()
    for entry in entries:
        experiment = _experiment(entry)
        # A run with a seed that its group already has is a copy or a rerun, and no new sample.
        repeats[seen := (experiment, entry.config.seed if entry.config else 0)] += 1
        groups.setdefault((experiment, repeats[seen]), Group([])).entries.append(entry)
    return list(groups.values())


def means(groups: Sequence[Group]) -> Table:
    evaluated = [(group, v) for group in groups if (v := group.entries[0].verdict)]
    shown = {name: key for name, key in FIGURES.items() if any(g.mean(key) for g, _ in evaluated)}
    rows = [
        [
            *(group.name, str(len(group.entries)), *map(group.mean, shown.values())),
            *(str(group.entries[0].threat), verdict["suite"], str(verdict["count"])),
            group.entries[0].method,
        ]
        for group, verdict in evaluated
    ]
    headings = ["Name", "Seeds", *shown, "Threat", "Suite", "Images", "Method"]
    return Table("Means over seeds", headings, rows)


def _experiment(entry: Entry) -> str:
    """Describe all that decides an entry's figures, apart from the seed."""
    config, info, verdict = entry.config, entry.info, entry.verdict or {}
    if not config or not info or (config.model == FROM_PYTHON and not info.structure):
        return str(entry.path)
    settings = config.model_dump(mode="json", exclude={"seed", *Config.about(Role.NO_EFFECT)})
    hashes = {key: value for key, value in info.hashes.items() if key != "model"}
    trained = [settings, entry.method, hashes, info.structure, info.finished]
    tested = [entry.threat, verdict.get("suite"), verdict.get("data", {}).get("sha256")]
    return json.dumps([trained, tested, verdict.get("certified_accuracy") is None], sort_keys=True)
