"""Our preprocessing for a hub's model against its publisher's, without a connection."""

import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from torchvision.transforms.functional import pil_to_tensor

from unshaken import InputError
from unshaken.data import Resize
from unshaken.models import ModelSpec

IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
SIZES = [(375, 500), (500, 333), (400, 400), (97, 310), (262, 131)]


def sides(height, width=None):
    return {"height": height, "width": width or height}


def edge(side):
    return {"shortest_edge": side}


# The defaults of each class, settings in the style of its checkpoints, and unusual ones.
PROCESSORS = [
    *((kind, {}) for kind in ("Beit", "Bit", "CLIP", "ConvNext", "DeiT", "EfficientNet", "Levit")),
    *((kind, {}) for kind in ("MobileNetV1", "MobileNetV2", "MobileViT", "Perceiver", "Pvt")),
    *((kind, {}) for kind in ("PoolFormer", "PPLCNet", "Segformer", "Siglip", "ViT", "Gemma3")),
    ("Bit", {"size": edge(256), "crop_size": sides(224), **IMAGENET}),
    ("Bit", {"size": edge(256), "crop_size": sides(224, 160)}),
    ("ConvNext", {"size": edge(224), **IMAGENET}),
    ("ConvNext", {"size": edge(224), "crop_pct": 1.1}),
    ("DeiT", {"size": sides(384), "do_center_crop": False, **IMAGENET}),
    ("DeiT", {"size": sides(231, 300)}),
    ("EfficientNet", {"size": sides(600), "resample": 0, **IMAGENET}),
    ("EfficientNet", {"size": sides(224), "resample": 0, "include_top": False}),
    ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5, "do_center_crop": True}),
    ("Levit", {"size": edge(384), "crop_size": sides(384)}),
    ("MobileViT", {"size": edge(288), "resample": 2}),
    ("MobileViT", {"size": edge(288), "do_flip_channel_order": False}),
    ("PoolFormer", {"size": sides(224), "crop_pct": 0.95}),
    ("PPLCNet", {"size": sides(80, 160), "resize_short": None, "do_center_crop": False}),
    ("ViT", {"do_rescale": False, "image_mean": [124, 116, 104], "image_std": [58, 57, 59]}),
    ("ViT", {"resample": 1}),
    ("ViT", {"do_rescale": False, "do_normalize": False}),
    ("ViT", {"image_mean": 0.4, "image_std": 0.3, "size": sides(8)}),
]


def saved(kind, settings, channels=3):
    is_new = kind == "PPLCNet" or settings.get("resample") == Image.Resampling.LANCZOS
    if is_new and transformers.__version__.startswith("5.0."):
        pytest.skip("this release of transformers has no such processor")
    transformers.ResNetConfig(num_channels=channels).save_pretrained("model")
    getattr(transformers, f"{kind}ImageProcessor")(**settings).save_pretrained("model")
    steps = transformers.AutoImageProcessor.from_pretrained("model")
    return lambda picture: steps(picture, return_tensors="pt")["pixel_values"][0]


def their_timm(settings):
    return timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=settings))


def saved_timm(**changes):
    settings = timm.get_pretrained_cfg("resnet18.a1_in1k").to_dict() | changes
    config = {"architecture": "resnet18", "num_classes": 3, "pretrained_cfg": settings}
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps(config))
    return their_timm(settings)


def noise(size, mode="RGB", margin=0):
    levels = np.random.default_rng(1).integers(margin, 256 - margin, (*size, 3), np.uint8)
    return Image.fromarray(levels).convert(mode)


def grey_levels_off(card, pixels, theirs):
    mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (card.mean, card.std))
    difference = (pixels - mean) / std - (theirs.flip(0) if card.bgr else theirs)
    return float((255 * std * difference).abs().max())


def assert_matches(name, theirs, mode="RGB"):
    card = ModelSpec(name).card
    resize = Resize(**json.loads(card.preprocessing.resize.model_dump_json()))  # as a run stores it
    for size in SIZES:
        picture = noise(size, mode)
        assert grey_levels_off(card, resize.picture(picture) / 255, theirs(picture)) < 2.1
        # Pillow chooses the order of its passes, which shows where they overshoot black or white.
        picture = noise(size, mode, margin=50 * (resize.library == "pillow"))
        array, expected = pil_to_tensor(picture)[None], theirs(picture)
        assert grey_levels_off(card, resize.batch(array)[0] / 255, expected) < 2.1
        assert grey_levels_off(card, resize.batch(array / 255)[0], expected) < 2.1


@pytest.mark.parametrize(("kind", "settings"), PROCESSORS)
def test_a_hugging_face_processor_is_reproduced(kind, settings):
    assert_matches("hf:model", saved(kind, settings))


@pytest.mark.parametrize(
    "changes",
    [
        {"crop_mode": "squash", "crop_pct": 1},
        {"crop_mode": "squash", "crop_pct": 0.91},
        {"crop_mode": "squash", "crop_pct": 1.2, "input_size": (3, 96, 64)},
        {"crop_mode": "border", "crop_pct": 1, "input_size": (3, 546, 546)},
        {"crop_mode": "border", "crop_pct": 0.9},
        {"crop_pct": 1.15},
        {"interpolation": "nearest"},
        {"interpolation": "lanczos"},
        {"crop_pct": 0.9, "input_size": (3, 256, 128)},
        {"crop_pct": 0.56, "input_size": (3, 112, 112)},  # 112 / 0.56 is just under 200
    ],
)
def test_a_timm_crop_is_reproduced(changes):
    assert_matches("timm:local-dir:model", saved_timm(**changes))


def test_a_timm_model_that_transformers_wraps_is_reproduced():
    assert_matches("hf:model", saved_timm(crop_mode="border"))


@pytest.mark.parametrize(
    "name", ["resnet50.IMAGENET1K_V2", "inception_v3.DEFAULT", "swin_t.DEFAULT"]
)
def test_torchvisions_transforms_are_reproduced(name):
    network, tag = name.split(".")
    weights = torchvision.models.get_model_weights(network)[tag]
    assert_matches(f"torchvision:{name}", weights.transforms())


def test_a_grey_model_is_reproduced():
    theirs = saved("ViT", {"image_mean": [0.3], "image_std": [0.2], "size": sides(28)}, channels=1)
    assert_matches("hf:model", theirs, "L")


@pytest.mark.parametrize("name", ["hf:model", "timm:local-dir:model"])
def test_a_model_with_more_channels_than_a_picture_keeps_its_published_values(name):
    mean, std = (0.48145466, 0.2, 0.3, 0.4), (0.26862954, 0.6, 0.7, 0.8)
    if name.startswith("hf"):
        saved("ViT", {"image_mean": mean, "image_std": std}, channels=4)
    else:
        saved_timm(input_size=(4, 64, 64), mean=mean, std=std)
    card = ModelSpec(name).card
    assert (card.mean, card.std, card.preprocessing.resize.channels) == (mean, std, 4)


def test_a_grey_image_gets_a_coloured_border():
    theirs, picture = saved_timm(crop_mode="border"), noise((40, 90), "L", margin=50)
    card = ModelSpec("timm:local-dir:model").card
    resize = card.preprocessing.resize
    for ours in resize.picture(picture), resize.batch(pil_to_tensor(picture)[None])[0]:
        assert grey_levels_off(card, ours / 255, theirs(picture.convert("RGB"))) < 2.1


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("TextNet", {}, "a size of its own"),
        ("ViT", {"do_resize": False}, "a size of its own"),
        ("CLIP", {"do_center_crop": False}, "a size of its own"),
        ("CLIP", {"do_resize": False}, "in a way of its own"),
        ("CLIP", {"size": edge(224) | {"longest_edge": 900}}, "longest_edge"),
        ("PPLCNet", {"size_divisor": 32}, "in a way of its own"),
        ("Donut", {"size": sides(64)}, "in a way of its own"),
        ("Siglip2", {}, "not an image"),
        ("ImageGPT", {"clusters": [[0, 0, 0], [1, 1, 1]]}, "input_ids, not an image"),
        ("ViT", {"image_mean": [124, 116, 104]}, r"mean \(124"),
        ("ViT", {"image_std": [-1, 1, 1]}, "positive deviation"),
        ("ViT", {"image_mean": [0.5, 0.5]}, "fails on a test picture"),
        ("ViT", {"auto_map": {"AutoImageProcessor": "own.Processor"}}, "never run"),
    ],
)
def test_a_processor_that_cannot_be_reproduced_is_refused(kind, settings, cause):
    saved(kind, settings)
    with pytest.raises(InputError, match=f"preprocessing of hf:model.*{cause}.*pass a module"):
        _ = ModelSpec("hf:model").card


def test_an_interpolation_that_we_lack_is_named():
    saved_timm(interpolation="hamming")
    with pytest.raises(InputError, match="its processor resizes with hamming"):
        _ = ModelSpec("timm:local-dir:model").card


@pytest.mark.parametrize(
    "change",
    [
        lambda steps, picture: steps(picture).roll(1, 2),
        lambda steps, picture: steps(picture)[[1, 0, 2]],
        lambda steps, picture: steps(picture.point(lambda level: 255 * (level / 255) ** 1.1)),
        lambda steps, picture: steps(picture.rotate(180 * (picture.height > picture.width))),
        lambda steps, picture: type(steps)(crop_size=224, resize_size=257)(picture),
        lambda steps, picture: type(steps)(crop_size=224, interpolation=Image.BICUBIC)(picture),
    ],
)
def test_a_step_that_the_settings_do_not_name_is_noticed(change, monkeypatch):
    preset = torchvision.transforms._presets.ImageClassification
    honest = type("Honest", (preset,), {"forward": preset.forward})(crop_size=224)
    monkeypatch.setattr(preset, "forward", lambda _, picture: change(honest, picture))
    with pytest.raises(InputError, match="in a way of its own"):
        _ = ModelSpec("torchvision:resnet18").card


def test_a_network_with_its_own_scaling_is_built_without_the_processor():
    saved("TextNet", {})
    spec = ModelSpec("hf:model.untrained", mean=0, std=1, bgr=False)
    assert spec.for_training((3, 32, 32), 2).network.config.num_labels == 2


def test_a_stored_stretch_still_crops_nothing():
    picture = noise((50, 70))
    stored = Resize(size=32, kept=0.875, stretch=True)
    expected = pil_to_tensor(picture.resize((32, 32), Image.Resampling.BILINEAR))
    assert torch.equal(stored.picture(picture), expected)
