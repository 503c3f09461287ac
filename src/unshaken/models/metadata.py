"""Read and write the JSON metadata that our model files store beside the weights."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from unshaken.data import Resize
from unshaken.errors import InputError
from unshaken.models.preprocessing import Preprocessing
from unshaken.models.provenance import Provenance
from unshaken.settings import Positive, Settings

FORMAT = 1
KEYS = ("unshaken_format", "class_names", "preprocessing", "network", "provenance")
OUTPUTS = "unshaken_outputs"
INPUT = "float32, count x channels x height x width, from 0 to 1"


class Metadata(Settings):
    """An export's metadata tells any program how to run it, with or without this package."""

    preprocessing: Preprocessing = Preprocessing()
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    """Whoever runs the file must standardise its input with `mean` and `std`, if they are set."""
    bgr: bool = False
    """The channels must be reversed after standardisation."""
    model: str | None = None
    activation: str | None = None
    provenance: Provenance = Provenance()

    def as_text(self) -> dict[str, str]:
        resize = self.preprocessing.resize
        assert resize is not None  # an export always knows its input
        steps = (
            resize.model_dump()
            if self.preprocessing.knows_resizing
            else dict.fromkeys(Resize.model_fields)
        )
        steps |= {"size": resize.sides, "channels": resize.channels}
        steps |= self.model_dump(include={"mean", "std", "bgr"})
        network = {
            "model": self.model,
            "activation": self.activation,
            "synonyms": self.preprocessing.synonyms,
        }
        names, provenance = self.preprocessing.class_names, self.provenance.model_dump()
        values = (FORMAT, names, {"input": INPUT, **steps}, network, provenance)
        return dict(zip(KEYS, map(json.dumps, values), strict=True))

    @classmethod
    def read(cls, text: Mapping[str, str], path: Path) -> Self:
        """Parse a file's metadata. The result is empty if the file is not one of our exports."""
        if not text.get(KEYS[0]):
            return cls()
        if text[KEYS[0]] != str(FORMAT):
            raise InputError(f"{path} was exported by a newer release. Upgrade unshaken.")
        with _reading(path):
            _, names, steps, network, provenance = (json.loads(text.get(k) or "{}") for k in KEYS)
            steps = {key: value for key, value in steps.items() if value is not None}
            scaling = {key: steps.pop(key) for key in ("mean", "std", "bgr") if key in steps}
            del steps["input"]
            return cls(
                preprocessing=Preprocessing(
                    resize=steps,
                    knows_resizing="interpolation" in steps,
                    class_names=names,
                    synonyms=network.pop("synonyms"),
                ),
                provenance=provenance,
                **scaling,
                **network,
            )


class WeightsMetadata(Settings):
    """What a weights file needs to say about itself, if it is to be used outside its run."""

    temperature: Positive = 1.0
    """Divide the logits by this. It is 1 if the head's weights hold the calibration already."""
    signature: dict[str, Any] = Field(default_factory=dict)
    """The logits that a user's network gave with these weights."""
    activation: str | None = None
    provenance: Provenance = Provenance()
    output: str | None = None
    """Which of the network's outputs was trained as its logits."""
    published_names: dict[str, str] = Field(default_factory=dict)
    """The lasting name of each tensor that the installed transformers calls otherwise."""

    def as_text(self) -> dict[str, str]:
        return (
            {}
            if self == WeightsMetadata()
            else {OUTPUTS: self.model_dump_json(exclude_defaults=True)}
        )

    @classmethod
    def read(cls, text: Mapping[str, str], path: Path) -> Self:
        with _reading(path):
            return cls(**json.loads(text.get(OUTPUTS, "{}")))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"The metadata in {path} is damaged. Export it again.") from None
