"""Layers that several networks share, including input standardisation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from unshaken.errors import choose
from unshaken.runtime.outputs import logits_in, tensors_by_key

Shape = tuple[int, ...]
"""The shape of one image is (channels, height, width)."""


class Standardise(nn.Module):
    """This layer computes (pixels - mean) / std, so a budget always refers to pixels in [0, 1]."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: float | Sequence[float], std: float | Sequence[float]) -> None:
        super().__init__()
        for name, values in ("mean", mean), ("std", std):
            self.register_buffer(name, torch.as_tensor(values).float().reshape(-1, 1, 1).clone())

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


class Standardised(nn.Module):
    """This wrapper standardises pixels for a network, and returns its logits as a tensor."""

    def __init__(
        self, network: nn.Module, mean: Sequence[float], std: Sequence[float], bgr: bool = False
    ) -> None:
        super().__init__()
        self.input_scaling = Standardise(mean, std)
        if bgr:  # a buffer, so that the state dict records it
            self.input_scaling.register_buffer("bgr", torch.tensor(True))
        self.network = network
        self.training = self.input_scaling.training = getattr(network, "training", False)
        if (tensor := next(network.parameters(), None)) is not None:
            self.input_scaling.to(tensor.device)

    def forward(self, images: Tensor) -> Tensor:
        images = self.input_scaling(images)
        if hasattr(self.input_scaling, "bgr"):
            images = images.flip(1)
        return logits_in(self.network(images))

    @property
    def scaling(self) -> dict[str, Any]:
        return self.take_apart(self.input_scaling.state_dict(prefix="input_scaling."))[1]

    @staticmethod
    def take_apart(state: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Split a state dict into the network's weights and any `mean`, `std` and `bgr`."""
        if not {"input_scaling.mean", "input_scaling.std"} <= state.keys():
            return state, {}
        rest = dict(state)
        scaling: dict[str, Any] = {"bgr": rest.pop("input_scaling.bgr", None) is not None}
        scaling |= {key: decimals(rest.pop(f"input_scaling.{key}")) for key in ("mean", "std")}
        return {key.removeprefix("network."): value for key, value in rest.items()}, scaling


class OneOutput(nn.Module):
    """This wrapper returns one of a network's outputs, which `key` names or numbers."""

    def __init__(self, network: nn.Module, key: str) -> None:
        super().__init__()
        self.network, self.key = network, key
        self.training = getattr(network, "training", False)

    def forward(self, images: Tensor) -> Tensor:
        output = self.network(images)
        if isinstance(output, Tensor):  # some return more only in one of their modes
            return output
        named = dict(tensors_by_key(output))
        numbered = {str(position): tensor for position, tensor in enumerate(named.values())}
        return choose("output", self.key, numbered | named)


def network_of(model: nn.Module) -> nn.Module:
    """Return the network inside our wrappers."""
    return network_of(model.network) if isinstance(model, Standardised | OneOutput) else model


def decimals(values: Tensor) -> list[float]:
    """Return the shortest decimals that give these float32 values: 0.485, not 0.48500001."""
    return [float(str(value)) for value in values.float().cpu().flatten().numpy()]


def narrowed(width: int, share: float) -> int:
    return max(2, round(width * share))


def conv_norm(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - 1) // 2, bias=False)
    return [conv, nn.BatchNorm2d(outputs)]


def pooled_classifier(width: int, classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes)]
