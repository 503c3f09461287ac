"""Every form of a data set gives the same pixels and labels as its arrays."""

import gzip
import io
import pickle
import struct
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch.utils.data import DataLoader

import unshaken
from unshaken import InputError
from unshaken.data import open_data

NAMES = ["cat", "ant", "bee"]
LABELS = np.arange(60) % 3


def smooth(side, channels):
    """Pictures whose neighbouring pixels are alike, as real ones are."""
    coarse = torch.rand(len(LABELS), channels, 3, 3, generator=torch.Generator().manual_seed(0))
    return (torch.nn.functional.interpolate(coarse, side, mode="bilinear") * 255).byte().numpy()


GREY, COLOUR, CIFAR = smooth(8, 1), smooth(8, 3), smooth(32, 3)
PICTURES = [Image.fromarray(each.transpose(1, 2, 0)) for each in COLOUR]


def assert_holds(images, pixels, labels=LABELS):
    assert np.array_equal(images.packed().tensor(), pixels)
    assert images.labels.tolist() == list(labels)


class Rows:
    def __init__(self, image, label, **more):
        self.keys, self.more = (image, label), more

    def __len__(self):
        return len(LABELS)

    def __getitem__(self, at):
        row = torch.from_numpy(COLOUR[at]), int(LABELS[at])
        return self.more | dict(zip(self.keys, row, strict=True))


def hugging_face(rows=slice(None)):
    kinds = {"img": datasets.Image(), "fine_label": datasets.ClassLabel(names=NAMES)}
    columns = {"img": PICTURES[rows], "fine_label": LABELS[rows], "id": [*range(60)][rows]}
    return datasets.Dataset.from_dict(
        columns, datasets.Features(kinds | {"id": datasets.Value("int32")})
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: Rows("image", "label"),
        lambda: Rows("scan", "target", patient=3, path="a.png"),
        lambda: DataLoader(Rows("pixel_values", "labels", index=0), 7, shuffle=True),
        lambda: [{"image": x, "label": y} for x, y in zip(PICTURES, LABELS, strict=True)],
        lambda: [*zip(PICTURES, LABELS, strict=True)],
        lambda: {"images": torch.from_numpy(COLOUR), "labels": LABELS},
        hugging_face,
        pytest.param(
            lambda: hugging_face().with_format("torch"),
            marks=pytest.mark.skipif(
                datasets.__version__.startswith("4.0."), reason="it needs an older torchvision"
            ),
        ),
        lambda: hugging_face().cast_column("img", datasets.Image(decode=False)),
        lambda: hugging_face().to_iterable_dataset(),
    ],
)
def test_rows_are_read(make):
    assert_holds(open_data(make()).training(), COLOUR)


def as_repository(splits):
    for name, rows in splits.items():
        for shard in range(2):
            file = Path(f"set/plain_text/{name}-0000{shard}-of-00002.parquet")
            file.parent.mkdir(parents=True, exist_ok=True)
            rows.shard(2, shard, contiguous=True).to_parquet(file)
    return "set"


@pytest.mark.parametrize(
    "store", [lambda splits: splits, as_repository, lambda s: s.save_to_disk("set") or "set"]
)
def test_a_hugging_face_set_keeps_its_splits_and_its_class_order(store):
    splits = {"train": hugging_face(slice(42)), "validation": hugging_face(slice(42, None))}
    source = open_data(data := store(datasets.DatasetDict(splits)))
    assert_holds(source.training(), COLOUR[:42], LABELS[:42])
    assert_holds(source.testing(), COLOUR[42:], LABELS[42:])
    run = unshaken.train("small-cnn", data, eps=0.01, epochs=1)
    assert [row["name"] for row in unshaken.evaluate(run.model, data, eps=0).per_class] == NAMES


def test_photos_of_many_sizes_in_parquet_are_resized_like_files():
    photos = [each.resize((9 + at % 5, 12)) for at, each in enumerate(PICTURES[:9])]
    for at, photo in enumerate(photos):
        Path(f"folder/{at // 3}").mkdir(parents=True, exist_ok=True)
        photo.save(f"folder/{at // 3}/{at}.png")
    datasets.Dataset.from_dict({"image": photos, "label": np.arange(9) // 3}).to_parquet("set")
    files = open_data("folder").testing()
    assert_holds(open_data("set").testing(), files.tensor(), files.labels)


def write_idx(name, array):
    header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
    content = header + array.astype("u1").tobytes()
    Path(name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)


@pytest.mark.parametrize(
    "pattern", ["{}-{}-idx{}-ubyte", "{}-{}.idx{}-ubyte", "{}-{}-idx{}-ubyte.gz"]
)
def test_idx_files_open_alone_or_as_a_folder(pattern):
    for split, rows in ("train", slice(40)), ("t10k", slice(40, None)):
        write_idx(pattern.format(split, "images", 3), GREY[rows, 0])
        write_idx(pattern.format(split, "labels", 1), LABELS[rows])
    assert_holds(open_data(".").training(), GREY[:40], LABELS[:40])
    for name in ".", pattern.format("t10k", "images", 3), pattern.format("t10k", "labels", 1):
        assert_holds(open_data(name).testing(), GREY[40:], LABELS[40:])


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize("protocol", [2, 4, 5, "binary"])
def test_cifars_batches_open_alone_or_as_a_folder(protocol):
    parts = {"data_batch_1": slice(20), "data_batch_2": slice(20, 40), "test_batch": slice(40, 60)}
    for name, rows in parts.items():
        flat, labels = CIFAR[rows].reshape(20, -1), LABELS[rows].tolist()
        if protocol == "binary":
            np.column_stack([labels, flat]).astype("u1").tofile(f"{name}.bin")
            Path("batches.meta.txt").write_text("\n".join(NAMES))
        else:
            batch = {b"data": flat, b"labels": labels, b"batch_label": Trap()}
            Path(name).write_bytes(pickle.dumps(batch, protocol))
            Path("batches.meta").write_bytes(pickle.dumps({"label_names": NAMES}, protocol))
    assert_holds(training := open_data(".").training(), CIFAR[:40], LABELS[:40])
    assert_holds(open_data(next(Path().glob("test*"))).testing(), CIFAR[40:], LABELS[40:])
    assert training.class_names == tuple(NAMES) and not Path("ran").exists()


@pytest.mark.parametrize(
    "keys", ["{}_images {}_labels", "X_{} Y_{}", "{}X {}Y", "{}_data {}_label"]
)
def test_an_npz_may_name_its_arrays_in_any_usual_way(keys):
    arrays = {}
    for split, rows in ("train", slice(40)), ("test", slice(40, None)):
        x, y = keys.format(split, split).split()
        arrays |= {x: GREY[rows, 0], y: LABELS[rows, None]}
    np.savez_compressed("set", **arrays)
    assert_holds(open_data("set.npz").testing(), GREY[40:], LABELS[40:])


def lines(rows, headings=None, separator=","):
    return "".join(separator.join(map(str, row)) + "\r\n" for row in [headings, *rows] if row)


FLAT = GREY.reshape(60, 64).tolist()
NUMBERED = [f"pixel{at}" for at in range(64)]
FIRST = [[y, *x] for x, y in zip(FLAT, LABELS, strict=True)]
LAST = [[*x, y] for x, y in zip(FLAT, LABELS, strict=True)]


def by_numpy(rows):
    np.savetxt(text := io.StringIO(), rows, delimiter=",")
    return text.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        lines(FIRST, ["label", *NUMBERED]),
        "\ufeff" + lines(LAST, [*NUMBERED, "Class"], ";") + ";;\n",
        lines(FIRST, ["label", *(f"{a + 1}x{b + 1}" for a in range(8) for b in range(8))], "\t"),
        lines([[at, *row] for at, row in enumerate(FIRST)], ["Unnamed: 0", "label", *NUMBERED]),
        lines([[at, *row] for at, row in enumerate(LAST)], ["", *range(64), "target"]),
        lines(FIRST, [*range(65)]),
        lines(FIRST),
        lines(
            np.array(FIRST)[:, [0, *np.argsort(NUMBERED) + 1]].tolist(), ["y", *sorted(NUMBERED)]
        ),
        lines(LAST),
        by_numpy(FIRST),
        lines([[y, *(v / 255 for v in x)] for y, *x in FIRST], ["label", *NUMBERED]),
        lines([[y, " ".join(map(str, x))] for y, *x in FIRST], ["emotion", "pixels"]),
    ],
    ids=range(12),
)
def test_a_table_of_pixels_is_read(text):
    Path("set.csv").write_text(text, "utf-8", newline="")
    assert_holds(open_data("set.csv").testing(), GREY)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_a_table_of_colours_is_read_in_either_order_with_its_splits(order):
    flat = COLOUR.transpose(order).reshape(60, -1).tolist()
    rows = [[*x, LABELS[at], "Training" if at < 40 else "PublicTest"] for at, x in enumerate(flat)]
    Path("set.csv").write_text(lines(rows, [*(f"p{at}" for at in range(192)), "label", "Usage"]))
    assert_holds(open_data("set.csv").testing(), COLOUR[40:], LABELS[40:])


def table(rows, headings=("label", *NUMBERED)):
    return lambda: Path("set.csv").write_text(lines(rows, headings)) and "set.csv"


def cut_idx():
    write_idx("a-labels-idx1-ubyte", LABELS)
    write_idx(name := "a-images-idx3-ubyte", GREY[:, 0])
    Path(name).write_bytes(Path(name).read_bytes()[:-64])
    return name


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (table(FLAT, NUMBERED), "needs a column called label"),
        (table([*FIRST[:5], FIRST[5][:-3]]), "line 7 has 62 cells, not 65"),
        (table([*FIRST[:5], [1, "", *FLAT[0][1:]]]), "line 7 has a pixel that is missing"),
        (table([*FIRST[:5], [1, 256, *FLAT[0][1:]]]), "line 7 has the pixel 256"),
        (table([row[:-1] for row in FIRST], ["label", *NUMBERED[:-1]]), "63 pixels in a row"),
        (table([*FIRST[:5], ["#REF!", *FLAT[0]]]), "image 5 has the label '#REF!'"),
        (cut_idx, "cut off"),
        (lambda: write_idx("a-images-idx3-ubyte", GREY) or "a-images-idx3-ubyte", "of labels"),
        (lambda: np.save("x.npy", GREY) or "x.npy", "a single NumPy array"),
        (lambda: Path("a.tgz").write_bytes(gzip.compress(b"abcd")) and "a.tgz", "unpacked first"),
        (
            lambda: Path("a.pkl").write_bytes(pickle.dumps({"a": 1})) and "a.pkl",
            "pickle that holds a",
        ),
        (lambda: Rows("image", "height", width=1), "The rows have width, image, height"),
    ],
)
def test_a_refusal_names_the_true_cause(make, message):
    with pytest.raises(InputError, match=message):
        open_data(make()).testing().tensor()


def save_pictures(folder, suffix="png"):
    Path(folder).mkdir(parents=True)
    for at, picture in enumerate(PICTURES):
        picture.save(f"{folder}/{at:05}.{suffix}")


@pytest.mark.parametrize("separator", ", ")
def test_a_list_of_pictures_may_have_many_numbers_beside_them(separator):
    save_pictures("pictures")
    rows = [[f"pictures/{at:05}.png", label, *range(16)] for at, label in enumerate(LABELS)]
    headings = ["path", "label", *(f"feature{at}" for at in range(16))]
    Path("list.txt").write_text(lines(rows, headings, separator))
    assert_holds(open_data("list.txt").testing(), COLOUR)


def test_a_parquet_files_column_of_splits_is_followed():
    hugging_face().add_column("split", ["train"] * 50 + ["test"] * 10).to_parquet("set.parquet")
    assert_holds(open_data("set.parquet").testing(), COLOUR[50:], LABELS[50:])


def test_another_pickle_of_flat_images_is_read_in_its_own_order():
    flat = CIFAR.transpose(0, 2, 3, 1).reshape(60, -1)
    Path("set.p").write_bytes(pickle.dumps({"features": flat, "labels": [*LABELS]}))
    assert_holds(open_data("set.p").testing(), CIFAR)


def test_an_npz_pairs_x_with_y_whatever_else_it_holds():
    np.savez("set", x=GREY[:, 0], y=LABELS, labels=NAMES, target=LABELS[::-1], train_labels=LABELS)
    assert_holds(open_data("set.npz").testing(), GREY)


def test_a_folder_may_have_a_table_for_each_split():
    for name, rows in ("mnist_train", FIRST[:40]), ("mnist_test", FIRST[40:]):
        Path(f"{name}.csv").write_text(lines(rows, ["label", *NUMBERED]))
    assert_holds(open_data(".").testing(), GREY[40:], LABELS[40:])


def test_gtsrbs_list_finds_its_pictures_below_it():
    save_pictures("Final_Test/Images", "ppm")
    rows = [[f"{at:05}.ppm", 8, 8, 1, 1, 7, 7, label] for at, label in enumerate(LABELS)]
    headings = "Filename Width Height Roi.X1 Roi.Y1 Roi.X2 Roi.Y2 ClassId"
    Path("GT-final_test.csv").write_text(lines(rows, headings.split(), ";"))
    assert_holds(open_data("GT-final_test.csv").testing(), COLOUR)


def test_tiny_imagenet_is_tested_on_its_annotated_validation_images():
    for folder in "train/n0", "train/n1", "train/n2", "val", "test":
        save_pictures(f"{folder}/images")
    rows = [[f"{at:05}.png", f"n{label}", 0, 0, 7, 7] for at, label in enumerate(LABELS)]
    Path("val/val_annotations.txt").write_text(lines(rows, separator="\t"))
    order = LABELS.argsort(kind="stable")
    for name in ".", "val":
        assert_holds(open_data(name).testing(), COLOUR[order], LABELS[order])


@pytest.mark.parametrize("suffix", ["png", "tiff", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_turned_picture_has_its_upright_size_and_pixels(orientation, suffix):
    (exif := Image.Exif())[274] = orientation
    Path("a").mkdir()
    stored = PICTURES[0].crop((0, 0, 8, 5))
    stored.save(f"a/0.{suffix}", exif=exif, lossless=True)
    stored.save("reference", "png", exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open("reference")))
    Path("reference").unlink()
    assert_holds(open_data(".").testing(), upright.transpose(2, 0, 1)[None], [0])


def test_a_mistyped_exif_tag_does_not_stop_a_picture():
    # XResolution must be a fraction, and here it is text. The orientation is 6.
    tags = struct.pack("<H HHIHH HHI4s I", 2, 274, 3, 1, 6, 0, 282, 2, 4, b"abc", 0)
    Path("a").mkdir()
    PICTURES[0].save("a/0.png", exif=b"Exif\0\0II*\0\x08\0\0\0" + tags)
    assert_holds(open_data(".").testing(), np.rot90(COLOUR[:1], -1, (2, 3)), [0])
