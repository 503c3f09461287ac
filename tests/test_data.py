"""Every form of the same images gives the same data, and bad data is named."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset, WeightedRandomSampler
from toys import patterns

from unshaken import InputError
from unshaken.data import Images, as_floats, image_buffer, images, named, open_data
from unshaken.data.augment import crop, flip, zoom
from unshaken.training.splits import hold_out, usual_validation_size

X, Y = patterns(70, shape=(3, 6, 9))
BYTES = (X * 255).round().byte().permute(0, 2, 3, 1).contiguous().numpy()


class Items(torch.utils.data.Dataset):
    def __init__(self, make):
        self.make = make

    def __len__(self):
        return len(Y)

    def __getitem__(self, index):
        return self.make(index), int(Y[index])


def saved(save=np.savez, **arrays):
    save("data.npz", **arrays)
    return "data.npz"


FORMS = {
    "float tensors": lambda: (X, Y),
    "bytes, channels last": lambda: (BYTES, Y.numpy()),
    "float64 arrays": lambda: (BYTES / 255, Y.tolist()),
    "big-endian": lambda: (X.numpy().astype(">f4"), Y.numpy().astype(">i4")),
    "reversed view": lambda: (BYTES[:, ::-1].copy()[:, ::-1], Y),
    "column of labels": lambda: (X, Y[:, None].float()),
    "one-hot labels": lambda: (X, F.one_hot(Y)),
    "dataset": lambda: TensorDataset(X, Y),
    "dataset of pictures": lambda: Items(lambda i: Image.fromarray(BYTES[i])),
    "shuffling loader": lambda: DataLoader(TensorDataset(X, Y), 16, shuffle=True, drop_last=True),
    "sampling loader": lambda: DataLoader(
        TensorDataset(X, Y), 16, sampler=SubsetRandomSampler(range(70)), drop_last=True
    ),
    "npz": lambda: saved(x=BYTES, y=Y),
    "compressed npz": lambda: saved(np.savez_compressed, x_test=X, y_test=Y, x_train=X, y_train=Y),
    "npz by column": lambda: saved(x=np.asfortranarray(BYTES), y=Y),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("on_disk", [False, True])
def test_every_form_gives_the_same_images(form, on_disk, monkeypatch):
    if on_disk:
        monkeypatch.setattr(image_buffer, "IN_MEMORY_BYTES", 1000)
        monkeypatch.setattr(images, "BLOCK_VALUES", 2000)
    data = open_data(FORMS[form]()).testing()
    assert torch.equal(as_floats(data.tensor()), X) and torch.equal(data.labels, Y)
    assert data.digest() == Images(X, Y).digest()
    assert data.limited(5).digest() == Images(X, Y).limited(5).digest()


def test_grey_images_and_a_single_image_need_no_extra_axis():
    assert open_data((BYTES[..., 0], Y)).testing().shape == (1, 6, 9)
    assert open_data((X[0], 3)).testing().shape == (3, 6, 9)


def test_floats_become_bytes_only_when_nothing_is_lost():
    assert Images(X, Y).packed().pixels.dtype == torch.uint8
    assert torch.equal(Images(X * 0.999, Y).packed().pixels, X * 0.999)


def test_a_rounding_error_outside_the_range_is_accepted():
    assert as_floats(open_data((X - 3e-8, Y)).testing().tensor()).min() == 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ((X - 0.5) / 0.25, Y), "run from -2 to 2. They look standardised"),
        (lambda: (X * 255, Y), "divide them by 255"),
        (lambda: (X.index_fill(0, torch.tensor([41]), torch.nan), Y), "Image 41 has a NaN"),
        (lambda: (BYTES.astype(int), Y), "int64, whose range is unclear"),
        (lambda: (X.flatten(1), Y), r"shape \(70, 162\)"),
        (lambda: (X[:0], Y[:0]), "one or more"),
        (lambda: (np.zeros((70, 3, 5, 3)), Y), "could come first or last"),
        (lambda: (torch.zeros(1, 1, 1, 1).expand(70, 1, 5000, 8), Y), "over the limit"),
        (lambda: (X, Y[:5]), "70 images but 5 labels"),
        (lambda: (X, Y - 1), "Label -1"),
        (lambda: (X, Y + 0.5), "not a class number"),
        (lambda: (X, ["cat"] * 69 + [None]), r"Label None \(image 69\)"),
        (lambda: (Y, X), "Pass \\(images, labels\\)"),
        (lambda: X, "data must be"),
        (lambda: "sampel", "Did you mean 'sample'"),
        (lambda: saved(scans=BYTES, kinds=Y), "holds scans, kinds"),
        (lambda: saved(x=BYTES, y=Y.numpy().astype(object)), "numeric arrays"),
        (lambda: saved(x_test=BYTES, y_test=Y), "no training images"),
        (lambda: Items(lambda i: X[i, :, : 3 + i % 2]), "differ in size"),
        (lambda: Items(lambda i: X[i] * torch.rand(())), "remove its random transforms"),
        (
            lambda: DataLoader(TensorDataset(X, Y), sampler=WeightedRandomSampler([1] * 70, 70)),
            "by weight",
        ),
    ],
)
def test_bad_data_is_named(make, message):
    with pytest.raises(InputError, match=message):
        open_data(make()).training()


def test_a_cut_off_file_is_named(npz):
    npz.write_bytes(npz.read_bytes()[:5000])
    with pytest.raises(InputError, match=r"toy\.npz is not a whole \.npz"):
        open_data(npz)


def test_the_sample_is_the_start_of_fashion_mnist():
    sample = open_data("sample")
    assert sample.training().labels[:8].tolist() == [9, 0, 0, 3, 0, 2, 7, 2]
    assert sample.testing().labels[:8].tolist() == [9, 2, 1, 1, 6, 1, 4, 6]
    assert sum(file.stat().st_size for file in named.SAMPLE.parent.iterdir()) <= 5_000_000


def unique_images(labels):
    return Images(torch.arange(len(labels)).view(torch.uint8).view(-1, 1, 1, 8), labels)


def test_cifars_validation_images_are_the_first_hundred_of_each_class():
    labels = torch.randperm(50_000) % 10
    _, held = hold_out(
        unique_images(labels), torch.arange(50_000), usual_validation_size(50_000), False
    )
    expected = torch.cat([(labels == label).nonzero()[:100] for label in range(10)])
    assert held.tolist() == sorted(expected.flatten().tolist())


@given(st.lists(st.integers(0, 6), min_size=20, max_size=80), st.integers(1, 12))
def test_holding_out_splits_the_images_and_leaves_every_class(labels, count):
    images = unique_images(torch.tensor(labels))
    rest, held = hold_out(images, torch.arange(len(labels)), count, True)
    assert len(held) == count and set(images.labels[rest].tolist()) == set(labels)
    assert sorted(torch.cat([rest, held])) == [*range(len(labels))]


def test_a_crop_is_a_window_of_the_zero_padded_image():
    image = torch.randint(1, 256, (3, 32, 32), dtype=torch.uint8)
    padded = F.pad(image, (4, 4, 4, 4))
    windows = {padded[:, y : y + 32, x : x + 32].numpy().tobytes() for y, x in np.ndindex(9, 9)}
    assert {
        each.numpy().tobytes() for each in crop(image.expand(1500, -1, -1, -1), torch.rand(1500, 3))
    } == windows


def test_a_zoom_is_a_window_inside_the_image():
    """Each pixel holds its own position, so the result shows where the window lay."""
    across = (torch.arange(40, dtype=torch.float64) + 0.5).expand(40, 40) / 40
    draws = torch.rand(4000, 3)
    seen = zoom(torch.stack([across, across.T]).expand(4000, -1, -1, -1), draws)
    lines = torch.stack([seen[:, 0, 20], seen[:, 1, :, 20]], 1)[:, :, 4:-4]  # edges reflect
    sides, centres = lines.diff().mean(2) * 40, lines.mean(2)
    assert lines.diff(2).abs().max() < 1e-6
    assert ((centres - 0.5).abs() + sides / 2).max() < 0.5 + 1e-6
    area, aspect = sides.prod(1), sides[:, 0] / sides[:, 1]
    assert 0.1999 < area.min() < 0.21 and 0.97 < area.max() < 1.0001
    assert 0.7499 < aspect.min() < 0.76 and 1.32 < aspect.max() < 1.3334
    together = torch.stack([area, aspect, *centres.T, draws[:, 0] < 0.5]).corrcoef()
    assert together.triu(1).abs().max() < 0.05


def test_a_zoom_of_bytes_is_that_of_their_floats():
    pixels, draws = (X * 255).byte(), torch.rand(70, 3)
    assert torch.equal(zoom(pixels, draws), zoom(pixels / 255, draws))


def test_a_flip_mirrors_about_half():
    flipped = flip(X, torch.rand(70, 3))
    same, mirrored = ((flipped == each).flatten(1).all(1) for each in (X, X.flip(3)))
    assert (same ^ mirrored).all() and 20 < mirrored.sum() < 50
