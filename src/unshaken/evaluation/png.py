"""Adversarial examples as PNG files, checked again after rounding to 8 bits."""

import io
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from unshaken.data import Images, as_floats
from unshaken.data.image_buffer import ImageBuffer
from unshaken.errors import InputError
from unshaken.evaluation.chunks import chunks
from unshaken.evaluation.result import Evaluation
from unshaken.evaluation.target_model import TargetModel
from unshaken.runs import files
from unshaken.threats import Threat

COLUMNS = ("file", "index", "label", "prediction", "within_budget", "fools_model")
ROUNDING = 1e-6
GROWTH = 1.05


def check_channels(shape: tuple[int, ...]) -> None:
    if shape[0] not in (1, 3):
        raise InputError(f"A PNG cannot hold {shape[0]} channels. Use adversarial.npy instead.")


def to_bytes(examples: Tensor, images: Tensor, threat: Threat, minimal: bool = False) -> Tensor:
    """Round to 8 bits: to the nearest level, or towards the original to stay within the budget.

    `minimal` examples lie on the decision boundary, so they first grow, and round outward.
    """
    if minimal:
        examples = threat.around(images).project(images.lerp(examples, GROWTH))
    levels, clean = examples * 255, images * 255
    outward = torch.where(levels > clean, (levels - 1e-3).ceil(), (levels + 1e-3).floor())
    nearest = outward if minimal else levels.round()
    inward = torch.where(levels > clean, (levels + 1e-3).floor(), (levels - 1e-3).ceil())
    outside = threat.geometry.exceeds((nearest - clean) / 255, threat.eps + ROUNDING)
    return inward.where(outside, nearest).byte()


def encode_png(pixels: Tensor) -> bytes:
    """Encode one uint8 image whose channels come first."""
    encoded = io.BytesIO()
    Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).cpu().numpy()).save(encoded, "PNG")
    return encoded.getvalue()


def save_pngs(
    folder: Path,
    result: Evaluation,
    examples: ImageBuffer,
    images: Images,
    target_model: TargetModel,
    threat: Threat,
) -> int:
    """Write a PNG per broken image and a CSV index. Return how many the rounding has spoilt."""
    (folder / "examples").mkdir(exist_ok=True)
    rows = []
    broken = (result.predictions == result.labels) & ~result.robust
    for chunk in chunks(images):
        if not len(index := broken[chunk].nonzero().squeeze(1)):
            continue
        clean = as_floats(images.read(index + chunk.start), examples.dtype).cpu()
        pictures = to_bytes(examples[chunk][index], clean, threat, result.radius is not None)
        rounded = as_floats(pictures, examples.dtype)
        inside = (threat.length(rounded - clean) <= threat.eps + ROUNDING).tolist()
        predictions = target_model.classify(rounded.to(target_model.device))[0].tolist()
        for row, number in enumerate((index + chunk.start).tolist()):
            label = int(result.labels[number])
            answer = predictions[row]
            fools = answer != label if result.target is None else answer == result.target
            name = f"examples/{number:06}{'' if fools and inside[row] else '-spoilt'}.png"
            (folder / name).write_bytes(encode_png(pictures[row]))
            values = (name, number, label, predictions[row], inside[row], fools)
            rows.append(dict(zip(COLUMNS, values, strict=True)))
    files.write_csv(folder / "examples.csv", rows, COLUMNS)
    return sum(not (row["within_budget"] and row["fools_model"]) for row in rows)
