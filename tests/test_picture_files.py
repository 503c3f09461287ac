"""Folders and CSV lists of pictures, as people really have them."""

import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2
from toys import patterns, same_weights, save_folder, tiny_cnn

import unshaken
from unshaken import InputError
from unshaken.data import Resize, decoding, open_data, picture_files, read_files
from unshaken.distributed import SINGLE_PROCESS
from unshaken.progress import Display
from unshaken.training import batches

RGB = np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8)
GREY = np.repeat(RGB[..., :1], 3, 2)
QUICK = {"eps": 0.03, "epochs": 3, "batch_size": 16, "progress": False}


def read(data, resize=None, split="all"):
    return read_files(
        open_data(data).resized(resize).first_of(split), Display(False), SINGLE_PROCESS
    )


def turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was held upright
    Image.fromarray(np.rot90(RGB)).save(path, exif=exif)


def with_palette(path):
    picture = Image.fromarray(np.arange(240, dtype=np.uint8).reshape(12, 20))
    picture.putpalette(RGB.tobytes())
    picture.save(path)


def half_transparent(path):
    alpha = np.where(np.arange(20) < 10, 255, 0).astype(np.uint8)[None, :, None].repeat(12, 0)
    Image.fromarray(np.concatenate([RGB, alpha], 2)).save(path)


@pytest.mark.parametrize(
    ("name", "save", "expected"),
    [
        ("a b é.PNG", lambda p: Image.fromarray(RGB).save(p, "PNG"), RGB),
        ("png named as.jpg", lambda p: Image.fromarray(RGB).save(p, "PNG"), RGB),
        ("no suffix", lambda p: Image.fromarray(RGB).save(p, "BMP"), RGB),
        ("grey.png", lambda p: Image.fromarray(GREY[..., 0]).save(p), GREY),
        ("palette.gif", with_palette, RGB),
        ("opaque.png", lambda p: Image.fromarray(RGB).convert("RGBA").save(p), RGB),
        ("alpha.png", half_transparent, np.where(np.arange(20)[:, None] < 10, RGB, 255)),
        ("cmyk.tiff", lambda p: Image.fromarray(RGB).convert("CMYK").save(p), RGB),
        ("16.png", lambda p: Image.fromarray(GREY[..., 0].astype("u2") * 257).save(p), GREY),
        (
            "16.tif",
            lambda p: Image.fromarray((GREY[..., 0].astype("u2") * 257).astype(">u2")).save(p),
            GREY,
        ),
        ("16.pgm", lambda p: Image.fromarray(GREY[..., 0].astype("i4") * 257).save(p), GREY),
        ("float.tif", lambda p: Image.fromarray(GREY[..., 0].astype("f4") / 255).save(p), GREY),
        ("exif.png", turned, RGB),
    ],
)
def test_a_picture_reads_as_a_viewer_shows_it(name, save, expected):
    Path("data/cat").mkdir(parents=True)
    save(Path("data/cat", name))
    images = read("data", Resize(size=(12, 20), channels=3))
    assert np.array_equal(images.tensor()[0].permute(1, 2, 0), expected)
    assert open_data("data").testing().shape[1:] == (12, 20)


@given(st.integers(20, 90), st.integers(20, 90), st.sampled_from([1.0, 0.95, 0.875]))
def test_resize_is_torchvisions_resize_and_centre_crop(height, width, kept):
    picture = Image.fromarray(RGB).resize((width, height), Image.Resampling.BICUBIC)
    steps = v2.Compose([v2.Resize(int(19 / kept)), v2.CenterCrop(19), v2.PILToTensor()])
    resize = Resize(size=19, kept=kept)
    from_array = resize.batch(v2.functional.pil_to_tensor(picture)[None])[0]
    for ours in resize.picture(picture), from_array:
        assert (ours.int() - steps(picture)).abs().max() <= 1


def test_system_files_are_skipped_and_a_missing_class_shifts_nothing():
    save_folder("data/Train", *patterns(30, 3), ["ant", "café", "zebra"])
    images, labels = patterns(9, 3, seed=1)
    nfd = unicodedata.normalize("NFD", "café")
    save_folder("data/test", images[labels > 0], labels[labels > 0], ["ant", nfd, "zebra"])
    for litter in "Thumbs.db", "._0.png", ".DS_Store", "notes.txt", ".cache/x.png", "@eaDir/x.png":
        for place in "data", "data/Train", "data/Train/ant":
            Path(place, litter).parent.mkdir(exist_ok=True)
            Path(place, litter).write_bytes(b"junk")
    assert read("data", split="train").labels.bincount().tolist() == [10, 10, 10]
    for test in read("data", split="test"), read("data/test"):
        assert test.labels.tolist() == [1, 1, 1, 2, 2, 2]
        assert test.class_names == ("ant", "café", "zebra")


def test_a_class_may_be_called_train_and_numbers_sort_as_numbers():
    save_folder("vehicles", *patterns(4, 2), ["train", "car"])
    assert read("vehicles").class_names == ("car", "train")
    save_folder("numbers", *patterns(3, 3), ["10", "2", "1"])
    assert read("numbers").class_names == ("1", "2", "10")


def test_the_default_size_and_channels_follow_the_pictures():
    save_folder("data", *patterns(4, 2, shape=(1, 9, 7)))
    assert read("data").shape == (1, 9, 7)
    Image.fromarray(RGB).save("data/1/z.png")
    assert read("data").shape == (3, 7, 7)


def test_every_broken_picture_is_named_before_training(monkeypatch):
    save_folder("data/train", *patterns(20, 2))
    save_folder("data/test", *patterns(4, 2, seed=1))
    Image.fromarray(RGB).save("data/test/0/cut.jpg")
    Path("data/test/0/cut.jpg").write_bytes(Path("data/test/0/cut.jpg").read_bytes()[:700])
    Path("data/test/1/phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    Image.fromarray(np.full((8, 8), np.nan, "f4")).save("data/test/1/nan.tif")
    Image.new("L", (40, 40)).save("data/test/1/vast.png")
    monkeypatch.setattr(decoding, "MAX_PIXELS", 1000)
    with pytest.raises(InputError, match=r"4 pictures.*cut\.jpg.*NaN.*phone\.HEIC.*vast.*limit"):
        unshaken.train(data="data", out="run", **QUICK)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("folder", "message"),
    [
        ("data/train", "in no class folder"),
        ("data/extra/cat", "has pictures in extra"),
        ("data/test/dog", "images of 'dog', but no training images"),
        ("data/training/0", "name the same split"),
    ],
)
def test_a_picture_in_the_wrong_place_is_never_dropped(folder, message):
    save_folder("data/train", *patterns(20, 2))
    Path(folder).mkdir(parents=True, exist_ok=True)
    Image.fromarray(RGB).save(f"{folder}/x.png")
    with pytest.raises(InputError, match=message):
        unshaken.train(data="data", **QUICK)


def test_val_is_the_test_set_of_a_folder_without_one_and_a_rare_class_trains():
    images, labels = patterns(90, 3)
    common = (labels < 2) | (torch.arange(90) == (labels == 2).nonzero()[0])
    save_folder("data/train", images[common], labels[common], ["a", "b", "rare"])
    save_folder("data/val", *patterns(20, 2, seed=1), ["a", "b"])
    shutil.copy(next(Path("data/train/a").iterdir()), "data/val/a/copy.png")
    unshaken.train(data="data", out="run", **QUICK)
    assert unshaken.runs.RunFolder("run").info().sizes == {"train": 55, "val": 6}
    result = unshaken.evaluate("run", suite="quick")
    assert "Not a test set: 1 of these 21" in " ".join(result.findings)
    assert result.clean_accuracy == 1 and all("val" in file for file in result.data["files"])
    assert unshaken.evaluate("run", limit=4, suite="quick").labels.tolist() == [0, 0, 1, 1]
    with pytest.raises(InputError, match="val holds the test images"):
        unshaken.train(data="data", val="data/val", **QUICK)


def test_images_that_a_run_or_the_run_before_it_has_seen_are_counted():
    (images, labels), other = patterns(100, 3), patterns(60, 3, seed=1)
    unshaken.train(None, (images[:60], labels[:60]), out="first", **QUICK)
    unshaken.train("first", other, out="second", **QUICK)
    overlapping = (images[45:] * 255).round().byte(), labels[45:]
    for model, weights in ("second", None), ("small-cnn", "first/best.safetensors"):
        result = unshaken.evaluate(model, overlapping, eps=0, weights=weights)
        assert "Not a test set: 15 of these 55" in " ".join(result.findings)


def test_an_image_folder_and_further_training_keep_the_models_class_numbers():
    images, labels = patterns(90, 3)
    save_folder("all", images, labels, ["a", "license", "z"])
    save_folder("two", images[labels > 0], labels[labels > 0], ["a", "license", "z"])
    Path("all/New folder").mkdir()
    model = unshaken.train(None, "all", **QUICK).model
    enlarged = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Resize(16)])
    further = unshaken.train(model, "two", lr=1e-6, **QUICK).model
    for each in model, further:
        result = unshaken.evaluate(each, ImageFolder("two", enlarged), eps=0)
        assert result.clean_accuracy == 1 and result.labels.unique().tolist() == [1, 2]


@pytest.mark.parametrize("method", ["fast", "at-te-bs"])
def test_a_run_is_the_same_resident_buffered_or_decoded_each_epoch(method, monkeypatch):
    save_folder("data", *patterns(60, 3))
    options = {"method": method, "augment": "crop-flip", **QUICK}
    resident = unshaken.train(tiny_cnn(3), "data", **options).model
    monkeypatch.setattr(batches, "RESIDENT_BYTES", 0)
    monkeypatch.setattr("unshaken.data.image_buffer.IN_MEMORY_BYTES", 100)
    assert same_weights(unshaken.train(tiny_cnn(3), "data", **options).model, resident)
    monkeypatch.setattr(picture_files.shutil, "disk_usage", lambda _: type("Full", (), {"free": 0}))
    assert same_weights(unshaken.train(tiny_cnn(3), "data", **options).model, resident)


def test_a_model_remembers_the_size_that_it_was_trained_at():
    images, labels = patterns(120, 3, shape=(3, 16, 24))
    run = unshaken.train(None, (images, labels), image_size=8, out="run", **QUICK)
    save_folder("data", images, labels)
    for model in run.model, "run":
        for data in (images, labels), "data":
            result = unshaken.evaluate(model, data, eps=0)
            assert result.adversarial.shape[1:] == (3, 8, 8) and result.clean_accuracy > 0.9


def test_a_dataset_of_mixed_sizes_and_named_labels_trains_with_image_size():
    images, labels = patterns(60, 2)
    items = [
        (
            v2.functional.to_pil_image(x).resize((8 + n % 5,) * 2).convert("L" if n < 3 else "RGB"),
            ["no", "yes"][y],
        )
        for n, (x, y) in enumerate(zip(images, labels, strict=True))
    ]
    data = torch.utils.data.Subset(items, range(60))
    run = unshaken.train(None, data, image_size=8, method="at-te", **QUICK | {"epochs": 8})
    only_yes = images[labels == 1], ["yes"] * 30
    assert unshaken.evaluate(run.model, only_yes, eps=0).clean_accuracy > 0.9


def test_random_resized_crops_follow_the_usual_distribution():
    import random

    boxes = np.array([picture_files._random_box(500, 375, random.Random(n)) for n in range(1500)])
    theirs = v2.RandomResizedCrop(8)
    sizes = [theirs.make_params([torch.empty(3, 375, 500)]) for _ in range(1500)]
    areas = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
    expected = [size["height"] * size["width"] for size in sizes]
    assert np.allclose(*(np.quantile(a, [0.1, 0.5, 0.9]) for a in (areas, expected)), rtol=0.1)


LIST = "path,label\npics/a.png,cat\npics/b c.png,7\n"


@pytest.fixture
def listed():
    Path("sets/pics").mkdir(parents=True)
    for name in "a", "b c":
        Image.fromarray(RGB).save(f"sets/pics/{name}.png")

    def save(text, encoding="utf-8"):
        Path("sets/list.csv").write_bytes(text.encode(encoding))
        return "sets/list.csv"

    return save


@pytest.mark.parametrize(
    "text",
    [
        LIST,
        "\ufeff" + LIST.replace("\n", "\r\n").replace(",", ";").replace("/", "\\"),
        "sep=;\n" + LIST.replace(",", ";"),
        LIST.replace(",", "\t").replace("\n", "\r"),
        "My photos, 2026,\n,,\n" + LIST.replace("\n", ",\n\n") + ",,\n",
        LIST.removeprefix("path,label\n"),
        'Class , File Name\n"cat" , pics/a.png\n7.0, "pics/b c.png"',
        ",image,label,notes\n0,pics/a.png,cat,x\n1,pics/b c.png,7\n2,pics/a.png,cat\n",
    ],
)
def test_a_list_reads_the_same_however_it_was_saved(text, listed):
    images = read(listed(text))
    assert [Path(path).name for path in images.paths] == ["a.png", "b c.png"]
    assert [images.class_names[label] for label in images.labels] == ["cat", "7"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LIST.replace(",7", ","), "line 3 has no label"),
        (LIST.replace(",7", ",#N/A"), "line 3 has no label"),
        (LIST.replace(",7", ",Cat"), "'Cat', and an earlier line 'cat'"),
        (LIST.replace(",7", ",big, red"), "line 3 has more cells"),
        (LIST.replace("b c", "a"), "picture of line 2 again"),
        (LIST.replace("b c", "none"), "line 3 names .*none.png, which does not exist"),
        (LIST.replace("pics/b c", "~none"), "line 3 names .*~none.png, which does not exist"),
        pytest.param(LIST.replace("b c", "b" * 300), "line 3 names .* not exist", id="long"),
        (LIST.replace(",7", ",cat\x1b[0m"), "line 3 has a control character"),
        (LIST.replace(",7", ",7.000"), "line 3 .* as 7 or 7000"),
        ("path,label,is_test\npics/a.png,1,0\nTotal,1,2", "line 3 names .*Total"),
        (LIST.replace("cat", "1200").replace("7", "1 200"), "'1 200', and an earlier line '1200'"),
        (LIST.replace("cat", "café"), "CSV UTF-8"),
        ("id,kind,x\n1,pics/a.png,cat", "needs a column called path .* It has id, kind, x"),
        ("path,label,split\npics/a.png,cat,tran", "train, val or test"),
        (LIST.replace("cat", '"cat'), "quote that is not closed"),
        ("path,split\npics/a.png,train", "needs a column called path"),
        ("path,label\n", "lists no pictures"),
    ],
)
def test_an_unclear_list_names_its_line(text, message, listed):
    with pytest.raises(InputError, match=message):
        open_data(listed(text, "cp1252"))


def test_a_tilde_may_start_a_name_or_stand_for_home(listed, monkeypatch):
    Path("sets/pics/a.png").rename("sets/~a.png")
    for variable in "HOME", "USERPROFILE":
        monkeypatch.setenv(variable, str(Path("sets/pics").resolve()))
    images = read(listed("path,label\n~a.png,cat\n~/b c.png,dog"))
    assert [Path(path).name for path in images.paths] == ["~a.png", "b c.png"]


def test_a_list_may_name_the_splits(listed):
    source = open_data(listed("path,label,split\npics/a.png,cat,Train\npics/b c.png,dog,valid"))
    assert (source.training().labels.item(), source.testing().labels.item()) == (0, 1)
