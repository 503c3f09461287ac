"""Resolve every way of naming a model through one class, `ModelSpec`."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import torch
from torch import nn

from unshaken.data.headings import key_for
from unshaken.errors import InputError
from unshaken.file_kinds import kind_of
from unshaken.findings import Finding
from unshaken.models import catalogue, hubs
from unshaken.models.adapters import PROBED_IMAGES, as_module, chosen_output
from unshaken.models.calibration import set_temperature
from unshaken.models.files import names_file, open_file
from unshaken.models.layers import OneOutput, Shape, Standardised, network_of
from unshaken.models.matching import Loaded, load_weights, saved_classes
from unshaken.models.metadata import Metadata
from unshaken.models.preprocessing import Preprocessing
from unshaken.models.provenance import Provenance
from unshaken.models.signature import computes_alike, signature
from unshaken.models.weights import Weights, read_weights
from unshaken.models.wrappers import preprocessing_within
from unshaken.parsing import Deviation, Mean
from unshaken.settings import Settings
from unshaken.user_code import import_object, names_code, portable

OTHER_FORMS = {
    "timm:NAME": "pretrained, such as timm:resnet18.a1_in1k",
    "torchvision:NAME": "pretrained, such as torchvision:resnet50",
    "hf:NAME": "from Hugging Face, such as hf:microsoft/resnet-50",
    "FILE.py:CALLABLE": "your own network; also PACKAGE.MODULE:CALLABLE",
    "FILE.onnx": "an ONNX model",
    "FILE.pt2": "a model from torch.export; needs --trust",
    "FILE.pt": "a TorchScript model; needs --trust",
    "FOLDER": "a run's network, with its best weights",
}


class Scaling(Settings):
    """The mean and deviation each have one value for all channels, or one per channel."""

    mean: Mean | None = None
    std: Deviation | None = None
    bgr: bool = False


def runs_code(name: str) -> bool:
    """Return whether opening this model runs code beyond the libraries that we depend on."""
    return names_file(name) or (names_code(name) and not hubs.names_hub(name))


def in_catalogue(name: str) -> bool:
    return not hubs.names_hub(name) and not runs_code(name)


def portable_name(name: str) -> str:
    """Return a name for the same model that is valid from any working folder."""
    place, _, rest = name.rpartition(":")
    if names_file(name):
        return str(Path(name).expanduser().resolve())
    if place == "hf" and Path(rest).is_dir():
        return f"hf:{Path(rest).resolve()}"
    return portable(name)


@dataclass
class ModelSpec:
    """A specification says what input a model expects, and builds it for training or inference.

    A module that is passed in is used as it is, so pass a copy if it must not change.
    """

    model: Callable[..., Any] | str | PathLike[str]
    weights: str | PathLike[str] | None = None
    activation: str | None = None
    mean: Any = None
    std: Any = None
    trust: bool = False
    blueprint: hubs.Blueprint | None = None
    bgr: bool | None = None
    """A stored run supplies `blueprint` and `bgr`, so that it loads without asking the hub."""
    output: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.model, type):
            raise InputError(f"model is the class {self.model.__name__}. Add (), to make one.")
        if not isinstance(self.model, str | PathLike) and not callable(self.model):
            kind = type(self.model).__name__
            raise InputError(f"model must be an nn.Module, a function or a name, not {kind}.")
        self.name = "" if callable(self.model) else fspath(self.model)
        self.from_hub = hubs.names_hub(self.name)
        self.from_catalogue = bool(self.name) and in_catalogue(self.name)
        if self.activation and not self.from_catalogue:
            raise InputError("activation applies only to the named networks. Leave it out.")
        if self.from_catalogue and self.name not in catalogue.ARCHITECTURES:
            _refuse_path(self.name)
        self._given, self._loaded = Scaling(mean=self.mean, std=self.std), Loaded()
        self._output_findings: list[Finding] = []
        self.passes = 0
        """The images that went through the model to find its output."""

    @property
    def findings(self) -> list[Finding]:
        """What a user should know of the weights and the outputs, once the model is built."""
        return self._loaded.findings + self._output_findings

    @property
    def keeps_head(self) -> bool:
        return self._prebuilt is not None

    @property
    def pretrained(self) -> bool:
        return self.from_hub and (bool(self.weights) or not self.name.endswith(hubs.UNTRAINED))

    @cached_property
    def preprocessing(self) -> Preprocessing:
        if self._metadata.preprocessing.resize:
            return self._metadata.preprocessing
        if self.from_hub:
            return self.card.preprocessing
        return Preprocessing() if self._prebuilt is None else preprocessing_within(self._prebuilt)

    @cached_property
    def provenance(self) -> Provenance:
        if self._weights or self._prebuilt is None:
            return self._metadata.provenance
        return Provenance.of(self._prebuilt)

    @property
    def channels(self) -> int | None:
        """Return the first convolution's input channels, if the module exists and has 1 or 3."""
        layers = self._prebuilt.modules() if self._prebuilt is not None else ()
        first = next((layer for layer in layers if isinstance(layer, nn.Conv2d)), None)
        return first.in_channels if first and first.in_channels in (1, 3) else None

    @property
    def usual_activation(self) -> str | None:
        if not self.from_catalogue:
            return None
        return self.activation or self._metadata.activation or catalogue.usual_activation(self.name)

    @property
    def scaling(self) -> Scaling:
        """Use the user's values, or else those of the weights, the module or the publisher."""
        mean: Any
        std: Any
        mean, std = self._given.mean or self._metadata.mean, self._given.std or self._metadata.std
        bgr = self._metadata.bgr if self._metadata.mean else self.bgr
        known: Mapping[str, Any] = self._loaded.scaling
        if not known and isinstance(self._prebuilt, Standardised):
            known = self._prebuilt.scaling
        elif not known and self.from_hub and not (mean and std and bgr is not None):
            known = vars(self.card)
        mean, std = mean or known.get("mean"), std or known.get("std")
        if not (mean or std):
            return Scaling()
        bgr = known.get("bgr", False) if bgr is None else bgr
        return Scaling(mean=mean or (0,), std=std or (1,), bgr=bgr)

    @cached_property
    def card(self) -> hubs.ModelCard:
        with hubs.consulting(self.name) as (hub, name):
            return hub.card(name)

    def for_training(self, shape: Shape, classes: int) -> nn.Module:
        """A named network gets a head for `classes`, whatever its weights were trained for."""
        network = self._network(shape, classes)
        self._load(network, None if self.keeps_head else classes)
        return set_temperature(self._wrapped(network, shape), 1.0)

    def as_saved(self, shape: Shape, classes: int | None = None) -> nn.Module:
        """Build the model with the head that it was trained with."""
        if self._prebuilt is None and classes is None:
            classes = self._saved_classes(shape)
        network = self._network(shape, classes)
        self._load(network)
        model = self._wrapped(network, shape)
        if self._weights:
            set_temperature(model, self._weights.outputs.temperature)
        return model.eval() if self.name else model

    def check_signature(self, model: nn.Module, shape: Shape) -> None:
        """Refuse a network that fits a run's weights, but is not the one that they trained in."""
        saved = self._weights.outputs.signature if self._weights else {}
        if saved and not computes_alike(signature(model, shape), saved, in_training=False):
            raise InputError(
                f"The network has changed: with {self.weights} it no longer computes what it did "
                "in training. Restore its code. To try other code with these weights, pass that "
                "as the model, and the file as weights."
            )

    def saved_preprocessing(self, classes: int) -> Preprocessing:
        """Drop the publisher's class names if the weights have a head of another size."""
        names = self.preprocessing.class_names or ()
        if self.from_hub and not self._metadata.preprocessing.resize and len(names) != classes:
            return self.preprocessing.but(class_names=None)
        return self.preprocessing

    @cached_property
    def _prebuilt(self) -> nn.Module | None:
        if callable(self.model):
            return as_module(self.model)
        if names_file(self.name):
            return open_file(self.name, self.trust)
        return (
            as_module(import_object(self.name, nn.Module, _takes_images))
            if runs_code(self.name)
            else None
        )

    @cached_property
    def _weights(self) -> Weights | None:
        return read_weights(self.weights) if self.weights else None

    @property
    def _metadata(self) -> Metadata:
        return self._weights.metadata if self._weights else Metadata()

    def _saved_classes(self, shape: Shape) -> int | None:
        if self._weights is None and not self.pretrained:
            raise InputError(
                f"{self.name} is an untrained network. Add weights, or pass a run folder."
            )
        if self._weights is None:
            return None
        with torch.device("meta"):
            network = self._network(shape, 2)
        return saved_classes(self._weights, network, 2)

    def _load(self, network: nn.Module, new_classes: int | None = None) -> None:
        if self._weights:
            scaled = bool(self._given.mean or self._given.std or self._metadata.mean)
            self._loaded = load_weights(self._weights, network_of(network), new_classes, scaled)

    def _wrapped(self, network: nn.Module, shape: Shape) -> nn.Module:
        key = self.output or (self._weights.outputs.output if self._weights else None)
        if self._prebuilt is None or isinstance(network, OneOutput):
            return self._standardised(network, shape)
        if key is None:
            key, self._output_findings = chosen_output(network, shape)
            self.passes += PROBED_IMAGES
        return self._standardised(network if key is None else OneOutput(network, key), shape)

    def _network(self, shape: Shape, classes: int | None) -> nn.Module:
        if self._prebuilt is not None:
            return (
                self._prebuilt.network
                if isinstance(self._prebuilt, Standardised)
                else self._prebuilt
            )
        if self.from_catalogue:
            return catalogue.build(self.name, shape, classes or 2, str(self.usual_activation))
        with hubs.consulting(self.name) as (hub, name):
            download = self.pretrained and not self.weights
            return hub.build(
                name, hubs.BuildRequest(shape, classes, download, self.blueprint)
            ).eval()

    def _standardised(self, network: nn.Module, shape: Shape) -> nn.Module:
        mean, std = self.scaling.mean, self.scaling.std
        if not mean or not std:
            return network
        if (
            isinstance(self._prebuilt, Standardised)
            and self._prebuilt.network is network
            and Scaling(**self._prebuilt.scaling) == self.scaling
        ):
            return self._prebuilt
        if {len(mean), len(std)} - {1, shape[0], 3 if shape[0] == 1 else 1}:
            raise InputError(
                f"mean has {len(mean)} values and std {len(std)}, for images with {shape[0]} "
                "channels. Give one value for all channels, or one for each."
            )
        return Standardised(network, mean, std, self.scaling.bgr)


def _takes_images(function: Any) -> bool:
    """Tell a function from images to scores from one that builds a network."""
    if not inspect.isfunction(function):
        return False
    first, *_ = [*inspect.signature(function).parameters.values(), None]
    return bool(first and first.default is first.empty and key_for("image", [first.name]))


def _refuse_path(name: str) -> None:
    path = Path(name)
    if path.is_file():
        raise InputError(
            f"{name} is {kind_of(path)}. For a network in code, write FILE.py:CALLABLE."
        )
    if (path / "config.json").is_file():
        raise InputError(f"{name} looks like a Hugging Face folder. Write hf:{name}.")
    if path.exists() or len(path.parts) > 1:
        raise InputError(
            f"{name} is not a run folder: there is no config.yaml in it. Check the path."
        )
