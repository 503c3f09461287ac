"""Per-epoch figures, read off passes that happen anyway and summed on the device."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unshaken.distributed import World
from unshaken.errors import InputError

BIN_WIDTH = 0.5
BIN_STARTS = tuple(BIN_WIDTH * i for i in range(11))  # ranges of cross-entropy; the last is open
RESERVED = (
    *("epoch", "lr", "seconds", "temperature"),
    *("loss", "train_accuracy", "true_class_probability"),
)


class Diagnostics:
    """Sums that become the columns of metrics.csv at the end of an epoch."""

    def __init__(self) -> None:
        self._sums: dict[str, Tensor] = {}
        self._counts: dict[str, int] = {}

    def record(self, name: str, values: Tensor, weight: int = 1) -> None:
        """Report the epoch's mean of `values` under `name`, each counted `weight` times."""
        if name in RESERVED or name.startswith(("val_", "live_val_")):
            raise InputError(f"metrics.csv has a column {name} of its own. Choose another name.")
        self._record(name, values, weight)

    def _record(self, name: str, values: Tensor, weight: int = 1) -> None:
        self._add(name, values.detach().sum() * weight)
        self._counts[name] = self._counts.get(name, 0) + values.numel() * weight

    @torch.no_grad()
    def record_fit(self, loss: Tensor, logits: Tensor, labels: Tensor) -> None:
        self._record("loss", loss, weight=len(labels))
        losses = F.cross_entropy(logits, labels, reduction="none")
        probability = losses.neg().exp()
        self._record("train_accuracy", logits.argmax(1) == labels)
        self._record("true_class_probability", probability)
        bins = (losses / BIN_WIDTH).nan_to_num().clamp(0, len(BIN_STARTS) - 1).long()
        members = bins[:, None] == torch.arange(len(BIN_STARTS), device=bins.device)
        self._add("bin_counts", members.sum(0))
        self._add("bin_probabilities", (members * probability[:, None]).sum(0))

    def diverged(self) -> bool:
        return "loss" in self._sums and not self._sums["loss"].isfinite().item()

    def state_dict(self) -> dict[str, Any]:
        return {"sums": {k: v.cpu() for k, v in self._sums.items()}, "counts": self._counts}

    def restore(self, states: Iterable[dict[str, Any]], device: torch.device) -> None:
        """Replace the sums by the total of these states."""
        self._sums, self._counts = {}, {}
        for state in states:
            self._merge(
                {name: value.to(device) for name, value in state["sums"].items()}, state["counts"]
            )

    def include(self, step: "Diagnostics") -> None:
        self._merge(step._sums, step._counts)

    def _merge(self, sums: dict[str, Tensor], counts: dict[str, int]) -> None:
        for name, value in sums.items():  # a replayed step will overwrite its own
            self._add(name, value if name in self._sums else value.clone())
        for name, count in counts.items():
            self._counts[name] = self._counts.get(name, 0) + count

    def close_epoch(self, world: World) -> dict[str, float]:
        self.restore(world.all_gather(self.state_dict()), torch.device("cpu"))
        figures = {name: self._sums[name].item() / count for name, count in self._counts.items()}
        counts = self._sums["bin_counts"]
        columns = {
            "share": counts / counts.sum(),
            "probability": self._sums["bin_probabilities"] / counts.clamp_min(1),
        }
        for kind, values in columns.items():
            for start, value in zip(BIN_STARTS, values.tolist(), strict=True):
                figures[f"loss_{start:.1f}_{kind}"] = value
        self._sums, self._counts = {}, {}
        return figures

    def _add(self, name: str, value: Tensor) -> None:
        self._sums[name] = (
            self._sums[name].to(value.device) + value if name in self._sums else value
        )
