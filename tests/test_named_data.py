"""The named sets, through the real loaders, on small files in the official formats."""

import gzip
import pickle
import struct
import tarfile
from pathlib import Path
from urllib.error import URLError

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.io import savemat
from torchvision import datasets
from torchvision.datasets.utils import calculate_md5
from toys import patterns, save_folder

import unshaken
from unshaken import InputError
from unshaken.data import named, open_data

ORIGINALS = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist
PIXELS = np.random.default_rng(0).integers(0, 256, (10, 3, 32, 32), np.uint8)


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    def refuse(*_, **__):
        raise URLError("no connection")

    monkeypatch.setenv("UNSHAKEN_DATA", "cache")
    monkeypatch.setattr("urllib.request.urlopen", refuse)
    Path("cache").mkdir()


def test_mnist_from_idx_files():
    raw = Path("cache/MNIST/raw")
    raw.mkdir(parents=True)
    for prefix, rows in ("train", slice(7)), ("t10k", slice(7, 10)):
        images, labels = PIXELS[rows, 0, :28, :28], np.arange(10, dtype="u1")[rows]
        header = struct.pack(">4i", 2051, len(images), 28, 28)
        (raw / f"{prefix}-images-idx3-ubyte").write_bytes(header + images.tobytes())
        header = struct.pack(">2i", 2049, len(labels))
        (raw / f"{prefix}-labels-idx1-ubyte").write_bytes(header + labels.tobytes())
    source = open_data("mnist")
    assert np.array_equal(source.training().tensor(), PIXELS[:7, :1, :28, :28])
    assert source.testing().labels.tolist() == [7, 8, 9] and source.threat(None, "linf").eps == 0.3


@pytest.mark.skipif(not ORIGINALS.is_dir(), reason="needs the package dataset-fashion-mnist")
def test_fashion_mnist_from_the_original_archives_placed_by_hand():
    Path("elsewhere/FashionMNIST/raw").mkdir(parents=True)
    for file in ORIGINALS.glob("*.gz"):
        Path("elsewhere/FashionMNIST/raw", file.name).write_bytes(file.read_bytes())
    test, sample = open_data("fashion-mnist:elsewhere").testing(), open_data("sample").testing()
    assert test.select(slice(1000)).digest() == sample.digest()
    assert test.class_names == sample.class_names
    stored = gzip.decompress((ORIGINALS / "t10k-images-idx3-ubyte.gz").read_bytes())
    assert test.tensor().numpy().tobytes() == stored[16:]


@pytest.mark.parametrize(("name", "prefix"), [("cifar10", ""), ("cifar100", "fine_")])
def test_cifar_from_its_archive(name, prefix, monkeypatch):
    kind = getattr(datasets, name.upper())
    batch = {"data": PIXELS.reshape(10, -1), f"{prefix}labels": [*range(9, -1, -1)]}
    contents = {file: batch for file, _ in kind.train_list + kind.test_list}
    contents[kind.meta["filename"]] = {f"{prefix}label_names": [*"jihgfedcba"]}
    Path(kind.base_folder).mkdir()
    for file, content in contents.items():
        Path(kind.base_folder, file).write_bytes(pickle.dumps(content))
    with tarfile.open(Path("cache", kind.filename), "w:gz") as archive:
        archive.add(kind.base_folder)
    monkeypatch.setattr(kind, "tgz_md5", calculate_md5(Path("cache", kind.filename)))
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda path, _: Path(path).exists())
    test = open_data(name).testing()
    assert np.array_equal(test.tensor(), PIXELS) and test.class_names[test.labels[0]] == "a"


def test_svhn_whose_zero_is_stored_as_ten(monkeypatch):
    for split in "train", "test":
        address, file, _ = datasets.SVHN.split_list[split]
        savemat(
            f"cache/{file}", {"X": PIXELS.transpose(2, 3, 1, 0), "y": np.arange(1, 11)[:, None]}
        )
        monkeypatch.setitem(
            datasets.SVHN.split_list, split, [address, file, calculate_md5(f"cache/{file}")]
        )
    images = open_data("svhn").training()
    assert np.array_equal(images.tensor(), PIXELS) and images.labels.tolist() == [*range(1, 10), 0]
    assert (
        unshaken.train(data="svhn", val=(PIXELS[:, ::-1], images.labels), epochs=1).config.augment
        == "none"
    )


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mnist", "train-images-idx3-ubyte.gz.* into cache/MNIST/raw"),
        ("cifar100", "cifar-100-python.tar.gz.* into cache.* UNSHAKEN_DATA"),
        ("svhn", "train_32x32.mat"),
        ("imagenet100", "train/ and val/.* imagenet100:FOLDER"),
    ],
)
def test_offline_says_what_to_fetch_and_where_to_put_it(name, message):
    with pytest.raises(InputError, match=message):
        unshaken.train(data=name)


def test_imagenet100_is_its_classes_resized_to_256_and_cropped_to_224():
    synsets = (named.HERE / "imagenet100.txt").read_text().split()
    save_folder("in/train", *patterns(101, 101), [*synsets, "n00000001"])
    save_folder("in/val", *patterns(101, 101), [*synsets, "n00000001"])
    frame = np.zeros((256, 300, 3), np.uint8)
    frame[16:240, 38:262] = 255
    Image.fromarray(frame).save(f"in/val/{synsets[0]}/0.png")
    test = open_data("imagenet100:in").testing()
    assert len(set(synsets)) == 100 and test.class_names == tuple(synsets) and len(test) == 101
    assert test.read(slice(1)).shape == (1, 3, 224, 224) and test.read(slice(1)).min() == 255


def test_imagenet_trains_at_growing_sizes():
    save_folder("cache/imagenet/train", *patterns(8, 2), ["n01", "n02"])
    save_folder("cache/imagenet/val", *patterns(2, 2, seed=1), ["n01", "n02"])
    sides = {}

    def spy(step):
        sides[step.clock.epoch] = step.images["clean"].shape[2]
        return torch.zeros(())

    method = unshaken.method("fbf", selection={"steps": 1}).adding(spy)
    with pytest.raises(InputError, match="cannot take images of 3 x 128 x 128"):
        unshaken.train("small-cnn", "imagenet", method=method)
    run = unshaken.train(
        "imagenet-resnet18",
        "imagenet",
        method=method.but(attack=None, loss=[{"kind": "cross-entropy", "view": "clean"}, spy]),
        epochs=5,
        limit=4,
        precision="float32",
    )
    assert [*sides.values()] == [128, 128, 224, 224, 288]
    assert (run.config.eps, run.config.std) == (4 / 255, (0.229, 0.224, 0.225))
