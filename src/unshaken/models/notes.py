"""What an exported file says about its model, beside the weights."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from unshaken.errors import InputError
from unshaken.models.intake import Intake
from unshaken.settings import Settings

FORMAT = 1
KEYS = ("unshaken_format", "class_names", "preprocessing", "network")
INPUT = "float32, count x channels x height x width, from 0 to 1"


class Notes(Settings):
    intake: Intake = Intake()
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    """With `mean`: the standardisation that the file leaves to whoever runs it."""
    model: str | None = None
    activation: str | None = None

    def as_text(self) -> dict[str, str]:
        """Each value is JSON, so that a program without this package can read it."""
        framing = self.intake.framing
        assert framing is not None  # an export always knows its input
        steps = framing.model_dump() | {"size": framing.sides, "mean": self.mean, "std": self.std}
        network = {
            "model": self.model,
            "activation": self.activation,
            "synonyms": self.intake.synonyms,
        }
        values = (FORMAT, self.intake.class_names, {"input": INPUT, **steps}, network)
        return dict(zip(KEYS, map(json.dumps, values), strict=True))

    @classmethod
    def read(cls, text: Mapping[str, str], path: Path) -> Self:
        """Empty for a file that is not one of our exports."""
        if not text.get(KEYS[0]):
            return cls()
        if text[KEYS[0]] != str(FORMAT):
            raise InputError(f"{path} was exported by a newer release. Upgrade unshaken.")
        try:
            _, names, steps, network = (json.loads(text[key]) for key in KEYS)
            scaling: dict[str, Any] = {key: steps.pop(key) for key in ("mean", "std")}
            del steps["input"]
            return cls(
                intake=Intake(framing=steps, class_names=names, synonyms=network.pop("synonyms")),
                **scaling,
                **network,
            )
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"The notes in {path} are damaged. Export it again.") from None
