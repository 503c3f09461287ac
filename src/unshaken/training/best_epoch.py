"""Validate each epoch, and keep the weights that did best."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from unshaken.findings import to_stored
from unshaken.methods.hooks import Context
from unshaken.methods.parts import Selection
from unshaken.runs import RunInfo
from unshaken.runs.files import snapshot
from unshaken.runtime import Network
from unshaken.training.findings import shows_collapse, training_findings
from unshaken.training.plan import Plan
from unshaken.training.validation import Score, Validator


@dataclass
class Best:
    """The best checkpoint so far. One that predicts nearly one class loses to any other."""

    epoch: int = 0
    rank: tuple[float, ...] = ()
    """The highest rank that any epoch has reached."""
    weights: dict[str, Tensor] | None = None
    own_rank: tuple[float, ...] = ()
    """The rank that the kept epoch had to reach. It is the one to beat once the leeway ends."""
    temperature: float = 1.0

    def consider(self, epoch: int, score: Score, network: Network, selection: Selection) -> None:
        figures = (score.robust, score.clean) if selection.by == "robust" else (score.clean,)
        rank = (not score.one_class, *figures)
        forgiven = (rank[0], rank[1] + selection.leeway, *rank[2:])
        if forgiven >= tuple(self.rank if selection.leeway else self.own_rank or self.rank):
            self.epoch, self.rank = epoch, max(rank, tuple(self.rank))
            lowered = (self.rank[0], self.rank[1] - selection.leeway, *self.rank[2:])
            self.own_rank = lowered if selection.leeway else rank
            self.weights, self.temperature = (
                snapshot(network.module.state_dict()),
                score.temperature,
            )

    def accompany(self, other: "Best", epoch: int, network: Network) -> None:
        """Keep this network's weights of whichever epoch `other` chooses."""
        if other.epoch == epoch:
            self.epoch, self.weights = epoch, snapshot(network.module.state_dict())
            self.temperature = other.temperature

    @property
    def one_class(self) -> bool:
        return not self.rank[0]


class EpochSelector:
    """Validates each epoch, and remembers the best one.

    The key of its dicts is `live`: false for the delivered weights, and true for the weights in
    training when an average is delivered in their place.
    """

    def __init__(self, plan: Plan, context: Context) -> None:
        self.plan, self.context, self.history = plan, context, context.history
        self.validator = Validator(plan, context.network)
        self.best = {False: Best(), True: Best()}
        self.temperatures = {False: 1.0, True: 1.0}
        """Of the latest weights."""
        self.stopped_early = False
        self._collapse: int | None = None
        """The first epoch from the best on that lost its robustness."""

    @property
    def networks(self) -> dict[bool, Network]:
        delivered, live = self.context.delivered, self.context.network
        return {False: delivered} | ({} if delivered is live else {True: live})

    def validate(self) -> dict[str, float] | None:
        """Complete the history's last row and return it, or drop it if the run is to stop early."""
        figures, selection = self.history.pop(), self.context.selection
        epoch = int(figures["epoch"])
        row: dict[str, float] = {"epoch": epoch}
        if selection.stop_on_drop is not None:
            probe = self.plan.world.on_leader(lambda: self.validator.probe(self.context.network))
            row["probe_robust_accuracy"] = probe
            before = self.history[-1]["probe_robust_accuracy"] if self.history else 0
            if before - probe > selection.stop_on_drop:
                self.stopped_early = True
                return None
        for live, network in self.networks.items():
            if live and not self.context.validates_live:
                self.best[live].accompany(self.best[False], epoch, network)
                self.temperatures[live] = self.temperatures[False]
                continue
            score, prefix = self.validator(network), "live_val" if live else "val"
            self.best[live].consider(epoch, score, network, selection)
            self.temperatures[live] = score.temperature
            row[f"{prefix}_clean_accuracy"] = score.clean
            row[f"{prefix}_robust_accuracy"] = score.robust
        if self.plan.method.calibrates:
            row["temperature"] = self.temperatures[False]
        self.history.append(row := row | figures)
        if self.best[False].epoch == epoch:
            self._collapse = None
        self._look_for_collapse([row])
        return row

    def info(self, finished: bool) -> RunInfo:
        best, epochs = self.best[False], len(self.history)
        found = training_findings(self.plan, epochs, best, self._collapse, self.stopped_early)
        return self.plan.info.but(best_epoch=best.epoch, finished=finished, **to_stored(found))

    def state_dict(self) -> list[dict[str, Any]]:
        return [vars(best) for best in self.best.values()]

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        """After the history has been restored."""
        self.best |= {live: Best(**kept) for live, kept in zip(self.best, state, strict=False)}
        self._look_for_collapse(self.history[self.best[False].epoch - 1 :])

    def _look_for_collapse(self, rows: list[dict[str, float]]) -> None:
        for row in rows:
            best_row = self.history[self.best[False].epoch - 1]
            if not self._collapse and shows_collapse(row, best_row, self.plan):
                self._collapse = int(row["epoch"])
