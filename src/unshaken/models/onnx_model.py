"""An ONNX file as a module. Its values come from ONNX Runtime, and its gradient from PyTorch."""

import hashlib
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from unshaken.errors import InputError, first_line, listing, require
from unshaken.models.adapters import in_batches
from unshaken.models.onnx_graph import Translation
from unshaken.runtime import isolated

PIXEL_TYPES = {"float": np.float32, "float16": np.float16, "double": np.float64, "uint8": np.uint8}
SAME, ALIKE = 1e-4, 0.2  # relative errors; integer layers round otherwise than their translation


class Session:
    """Runs the file on images that are channels-first floats, whatever form it takes them in."""

    def __init__(self, path: Path) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # we share cores
        self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        inputs = self._session.get_inputs()
        kind = inputs[0].type.removeprefix("tensor(").removesuffix(")")
        if len(inputs) != 1 or kind not in PIXEL_TYPES:
            found = listing(f"{each.name} ({each.type})" for each in inputs)
            raise InputError(f"{path} takes {found}. It must take only images, as floats or bytes.")
        self.input, self.dtype = inputs[0].name, PIXEL_TYPES[kind]
        self.outputs = [each.name for each in self._session.get_outputs() if "map" not in each.type]
        self.metadata = self._session.get_modelmeta().custom_metadata_map
        sizes: list[Any] = inputs[0].shape or [None]
        count, self._sizes = sizes[0], sizes[1:]
        self.batch_sizes = (count, count) if isinstance(count, int) and count > 0 else (1, None)
        self._channels_last = len(self._sizes) == 3 and self._sizes[2] in (1, 3)
        self._channels_last &= self._sizes[:1] not in ([1], [3])

    @property
    def shape(self) -> tuple[Any, ...]:
        sizes = self._sizes
        return (sizes[2], *sizes[:2]) if self._channels_last else (*[1][: len(sizes) == 2], *sizes)

    def prepared(self, images: Tensor) -> Tensor:
        if self.dtype is np.uint8:
            images = (images.clamp(0, 1) * 255).round()
        if len(self._sizes) in (1, 2):
            return images.flatten(1, -len(self._sizes))
        return images.permute(0, 2, 3, 1) if self._channels_last else images

    def __call__(self, prepared: Tensor) -> dict[str, Tensor]:
        pixels = np.ascontiguousarray(prepared.float().numpy(force=True), self.dtype)
        try:
            values = self._session.run(self.outputs, {self.input: pixels})
        except Exception as error:  # ONNX Runtime's errors have no base class of their own
            raise RuntimeError(" ".join(str(error).split())) from None
        tensors = (torch.from_numpy(value).to(prepared.device) for value in values)
        floats = (each.to(torch.float32) if each.is_floating_point() else each for each in tensors)
        return dict(zip(self.outputs, floats, strict=True))

    def __deepcopy__(self, _: object) -> Self:
        return self


class OnnxModel(nn.Module):
    """A graph that cannot be translated has no gradient, and `obstacle` says why."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        for package in "onnx", "onnxruntime":
            require(package, "onnx")
        self.session = Session(path)
        with path.open("rb") as file:
            self.sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        self.translation: Translation | None = None
        self.obstacle: str | None = None
        self._error: float | None = None
        try:
            self.translation = Translation(path, self.session.input, self.session.outputs)
        except NotImplementedError as error:
            self.obstacle = str(error)
        self.eval()

    def extra_repr(self) -> str:
        return self.sha256

    def forward(self, images: Tensor) -> Any:
        outputs = in_batches(self._run, self.session.prepared(images), *self.session.batch_sizes)
        return outputs if len(outputs) > 1 else next(iter(outputs.values()))

    def _run(self, prepared: Tensor) -> dict[str, Tensor]:
        if self._error is None and self.translation:
            self._check(self.translation, prepared)
        if not self.translation:
            return self.session(prepared)
        # It always runs, because attacks read the logits behind a softmax from its calls.
        translated = self.translation(prepared)
        is_whole = len(translated) == len(self.session.outputs)
        if prepared.requires_grad and is_whole and self._error is not None and self._error < SAME:
            return translated
        own = self.session(prepared)
        return own | {key: _WithValues.apply(translated[key], own[key]) for key in translated}

    def _check(self, translation: Translation, prepared: Tensor) -> None:
        """Compare the translation with the runtime, on the first images that the model gets."""
        own = self.session(prepared)
        try:
            with isolated(0, prepared.device), torch.no_grad():
                translated = translation(prepared.float())
            scores = {key: own[key] for key in translated if own[key].is_floating_point()}
            errors = ((translated[key] - z).norm() / z.norm() for key, z in scores.items())
            self._error = float(torch.stack([*errors]).nan_to_num(0.0).max())
            if self._error > ALIKE:
                raise ValueError(f"its outputs are off by {self._error:.0%}")
        except (RuntimeError, ValueError, TypeError, IndexError, KeyError) as error:
            self.translation = None
            self.obstacle = f"its translation to PyTorch fails ({first_line(error)})"


class _WithValues(torch.autograd.Function):
    """The gradient of one tensor, with the values of another."""

    @staticmethod
    def forward(context: Any, translated: Tensor, values: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
