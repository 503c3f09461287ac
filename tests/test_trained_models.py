"""A trained model is calibrated, and knows its images, preprocessing and classes in every form."""

import json
import pickle
import shutil
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close
from toys import Around, codes, patterns, save_folder, tiny_cnn

import unshaken
from unshaken.data import Images, open_data
from unshaken.data.invariance import mirroring_is_safe, zooming_is_safe
from unshaken.models import ModelSpec, Standardised
from unshaken.models.calibration import fit_temperature

DATA, NAMES = patterns(90, 3), ["ant", "bee", "cat"]
QUICK = {"eps": 0.01, "epochs": 2, "batch_size": 16, "progress": False}


def seen(model, data, **options):
    result = unshaken.evaluate(model, data, eps=0, **options)
    return [int(f.split()[4]) for f in result.findings if f.code == "not-a-test-set"]


def notes_of(path):
    with safetensors.safe_open(path, "pt") as file:
        return {key: json.loads(text) for key, text in file.metadata().items() if key != "format"}


def test_every_form_of_a_model_knows_its_training_images():
    run = unshaken.train("small-cnn", DATA, **QUICK, out="run")
    for name in "m.pt2", "m.safetensors":
        unshaken.export("run", name)
    mixed = [torch.cat(pair) for pair in zip(DATA, patterns(10, 3, seed=5), strict=True)]
    forms = [
        *("run", run.model, unshaken.load("run"), "m.pt2"),
        unshaken.train("small-cnn", DATA, **QUICK).model,
        pickle.loads(pickle.dumps(run.model)),
        nn.Sequential(run.model, nn.Softmax(1)),
        unshaken.train(run.model, patterns(30, 3, seed=7), **QUICK).model,
    ]
    assert [seen(model, mixed, trust=True) for model in forms] == [[90]] * len(forms)
    assert seen("small-cnn", mixed, weights="m.safetensors") == [90]
    assert seen(run.model, patterns(10, 3, seed=5)) == []
    assert seen(unshaken.export("run", "bare.pt2", fingerprints=False), DATA, trust=True) == []


def test_weights_that_leave_their_run_keep_its_images_and_activation():
    run = unshaken.train("small-cnn", DATA, **QUICK, activation="silu", out="run")
    shutil.copy("run/best.safetensors", "copy.safetensors")
    assert seen("small-cnn", DATA, weights="copy.safetensors") == [90]
    copied = ModelSpec("small-cnn", "copy.safetensors").as_saved((3, 8, 8))
    assert_close(copied(DATA[0]), run.model(DATA[0]))


def test_test_images_that_chose_a_checkpoint_are_known_after_more_training(npz):
    first = unshaken.train("small-cnn", npz, select_on="test", **QUICK).model
    second = unshaken.train(first, npz, **QUICK).model
    assert seen(second, npz) == [len(np.load(npz)["y_test"])]


@pytest.mark.parametrize("size", [None, 6])
@pytest.mark.parametrize("trained_on", ["arrays", "png"])
def test_the_same_pixels_are_known_in_another_container(trained_on, size):
    save_folder("png", *DATA)
    save_folder("bmp", *DATA, suffix="bmp")
    forms = {"arrays": DATA, "png": "png", "bmp": "bmp", "doubles": (DATA[0].double(), DATA[1])}
    model = unshaken.train("small-cnn", forms[trained_on], image_size=size, **QUICK).model
    assert [seen(model, data) for data in forms.values()] == [[90]] * 4


def test_an_unfinished_run_says_so_wherever_it_is_used(command):
    def stop(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        unshaken.train("small-cnn", DATA, **QUICK, out="run", callbacks=stop)
    code, _, err = command("export run --out m.pt2")
    assert code == 0 and "Unfinished run" in err
    fresh = patterns(30, 3, seed=5)
    for model in "run", unshaken.load("run"), "m.pt2":
        assert "unfinished" in codes(unshaken.evaluate(model, fresh, eps=0, trust=True))
    finished = unshaken.resume("run", data=DATA).model
    assert "unfinished" not in codes(unshaken.evaluate(finished, fresh, eps=0))


@pytest.mark.parametrize(
    ("wrap", "knows_resizing", "names"),
    [
        (lambda model: nn.Sequential(model, nn.Softmax(1)), True, NAMES),
        (lambda model: Around(model, before=lambda x: x.clamp(0.1, 0.9)), True, NAMES),
        (lambda model: Around(model, after=lambda z: z.flip(1)), True, None),
        (lambda model: Around(model, before=lambda x: x[:, :, 1:, 1:]), False, NAMES),
        (lambda _: tiny_cnn(3, (3, 6, 6)), False, None),
    ],
)
def test_an_export_of_a_wrapped_model_states_only_what_holds(wrap, knows_resizing, names):
    save_folder("photos", *DATA, NAMES)
    model = unshaken.train("small-cnn", "photos", image_size=6, **QUICK).model
    size = None if knows_resizing else 6
    notes = notes_of(unshaken.export(wrap(model), "m.safetensors", image_size=size))
    assert notes["class_names"] == names and notes["preprocessing"]["size"] == [6, 6]
    assert notes["preprocessing"]["interpolation"] == ("bilinear" if knows_resizing else None)


def test_reversed_channels_survive_weights_and_exports():
    network, images = tiny_cnn(3).eval(), DATA[0]
    model = Standardised(network, [0.4, 0.5, 0.6], [0.2], bgr=True).eval()
    expected = network(((images - torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1)) / 0.2).flip(1))
    assert_close(model(images), expected)
    path = unshaken.export(model, "m.safetensors", image_size=8)
    assert notes_of(path)["preprocessing"]["bgr"] is True
    assert_close(ModelSpec(tiny_cnn(3, seed=1), path).as_saved((3, 8, 8)).eval()(images), expected)
    run = unshaken.train(model, DATA, **QUICK, out="run")
    assert_close(unshaken.load("run", model=tiny_cnn(3))(images), run.model(images))


@pytest.mark.parametrize("temperature", [0.3, 1.0, 2.5])
def test_the_fit_finds_the_temperature_that_made_the_labels(temperature):
    logits = 2 * torch.randn(20_000, 5)
    labels = torch.multinomial((logits / temperature).softmax(1), 1).squeeze(1)
    assert fit_temperature(logits, labels) == pytest.approx(temperature, rel=0.04)


def test_a_few_right_answers_do_not_prove_certainty():
    logits, labels = 2 * torch.eye(2).repeat(5, 1), torch.arange(10) % 2
    assert (logits / fit_temperature(logits, labels)).softmax(1).max() == pytest.approx(
        23 / 24, 1e-3
    )


class Cosine(nn.Linear):
    def forward(self, features):
        return 9 * F.linear(F.normalize(features), F.normalize(self.weight))


@pytest.mark.parametrize(
    "head",
    [nn.Linear(128, 10), Cosine(128, 10), nn.Sequential(nn.Linear(128, 10), nn.LogSoftmax(1))],
)
def test_the_default_methods_confidence_matches_its_accuracy_in_every_form(head):
    network, (images, labels) = tiny_cnn(), patterns(1000, seed=3, noise=0.7)
    network[-1] = head
    options = QUICK | {"batch_size": 50, "val": 500, "out": "run"}
    run = unshaken.train(network, patterns(2000, noise=0.7), **options)
    confidence, answers = (expected := run.model(images).softmax(1)).max(1)
    accuracy = (answers == labels).float().mean()
    assert 0.5 < accuracy < 0.99 and abs(confidence.mean() - accuracy) < 0.03
    assert run.history[run.best_epoch - 1]["temperature"] < 0.7

    loaded = unshaken.load("run", model=network)
    program = torch.export.load(unshaken.export(loaded, "m.pt2")).module()
    weights = (
        ModelSpec(network, unshaken.export(loaded, "m.safetensors")).as_saved((3, 8, 8)).eval()
    )
    for model in loaded, program, weights:
        assert_close(model(images).softmax(1), expected)
    save_folder("new", images[:1], labels[:1])
    assert unshaken.predict(loaded, "new")[0].probability == pytest.approx(
        confidence[0].item(), 1e-4
    )


def test_a_linear_head_holds_its_calibration_in_its_own_weights():
    run, plain = unshaken.train(tiny_cnn(3), DATA, **QUICK, out="run"), tiny_cnn(3).eval()
    plain.load_state_dict(load_file("run/best.safetensors"))
    assert torch.equal(plain(DATA[0]), run.model(DATA[0]))
    raw = unshaken.train(
        tiny_cnn(3), DATA, method=unshaken.method("fast", calibrate=False), **QUICK
    )
    temperature = run.history[run.best_epoch - 1]["temperature"]
    assert_close(raw.model(DATA[0]) / temperature, run.model(DATA[0]))


@pytest.mark.parametrize("head", [nn.Linear, Cosine])
@pytest.mark.parametrize("last", [nn.Softmax(1), nn.LogSoftmax(1), nn.Sigmoid()])
def test_calibration_leaves_probabilities_as_probabilities(head, last):
    network = tiny_cnn(3)
    network[-1] = nn.Sequential(head(128, 3), last)
    output = unshaken.train(network, DATA, **QUICK).model(DATA[0])
    values = output.exp() if isinstance(last, nn.LogSoftmax) else output
    assert 0 <= values.min() <= values.max() <= 1
    if not isinstance(last, nn.Sigmoid):
        assert_close(values.sum(1), torch.ones(90))


def with_frozen_head():
    network = tiny_cnn(3)
    network[-1].requires_grad_(False)
    return network


@pytest.mark.parametrize("container", [dict, SimpleNamespace, namedtuple("Output", "logits")])
def test_calibration_keeps_the_models_own_output_object(container):
    bare = unshaken.train(Around(with_frozen_head()), DATA, **QUICK).model
    wrapped = Around(with_frozen_head(), after=lambda logits: container(logits=logits))
    output = unshaken.train(wrapped, DATA, **QUICK).model(DATA[0])
    assert type(output) is container
    assert_close(output["logits"] if container is dict else output.logits, bare(DATA[0]))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_model_with_a_calibrating_hook_scripts_and_trains_inside_another():
    model = unshaken.train(with_frozen_head(), DATA, **QUICK).model
    assert model._forward_hooks
    assert_close(torch.jit.script(model)(DATA[0]), model(DATA[0]))
    run = unshaken.train(nn.Sequential(model), DATA, **QUICK, out="run")
    loaded = unshaken.load("run", model=nn.Sequential(with_frozen_head()))
    assert_close(loaded(DATA[0]), run.model(DATA[0]))


def directions(count=200):
    labels = np.arange(count) % 2
    images = np.random.default_rng(0).integers(0, 60, (count, 32, 32, 3), np.uint8)
    images[labels == 0, :, :12] += 180
    images[labels == 1, :, -12:] += 180
    return images, labels


@pytest.mark.parametrize("method", ["fast", "fbf"])
def test_classes_that_are_directions_are_not_mirrored(method):
    run = unshaken.train("small-cnn", directions(), method=method, **QUICK)
    assert run.config.augment in ("widening-no-flip", "crop")
    assert run.history[-1]["val_clean_accuracy"] == 1


def test_mirroring_is_safe_on_cifar_until_two_classes_are_arrows(real_data):
    photos = open_data(real_data / "cifar10.npz").training().limited(2000)
    assert mirroring_is_safe(photos)
    pixels, labels = photos.tensor().clone(), photos.labels.clone()
    arrow = torch.ones(10, 10, dtype=torch.uint8).tril() * 255
    for row in range(300):
        top, left = torch.randint(22, (2,))
        pixels[row, :, top : top + 10, left : left + 10] = arrow.flip(1) if row % 2 else arrow
        labels[row] = 10 + row % 2
    assert not mirroring_is_safe(Images(pixels, labels))


def tinted(side, count=120):
    """Noise whose colour is its class, in any part of the image."""
    pixels, labels = 0.7 * torch.rand(count, 3, side, side), torch.arange(count) % 3
    return pixels + 0.3 * F.one_hot(labels)[:, :, None, None], labels


@pytest.mark.parametrize(
    ("side", "fine_tune", "augment"),
    [(96, True, "zoom-flip"), (96, False, "widening"), (64, True, "shift-flip")],
)
def test_fine_tuning_zooms_into_a_few_large_photos(side, fine_tune, augment):
    options = QUICK | {"epochs": 1, "fine_tune": fine_tune}
    assert unshaken.train("small-cnn", tinted(side), **options).config.augment == augment


@pytest.mark.parametrize(
    ("side", "options", "overshoot"),
    [
        (224, {}, 2),
        (168, {}, 1.5),
        (96, {}, 1.1),
        (224, {"eps": "5/255"}, 1.6),
        (224, {"eps": "8/255"}, 1.1),
        (224, {"norm": "l2"}, 1.1),
        (224, {"fine_tune": False}, 1.1),
        (224, {"method": "fbf"}, 1),
        (224, {"method": unshaken.method("fast", overshoot=1.2)}, 1.2),
    ],
)
def test_a_few_large_photos_are_fine_tuned_at_a_larger_budget(side, options, overshoot):
    options = QUICK | {"epochs": 1, "fine_tune": True, "eps": "4/255", "augment": "none"} | options
    run = unshaken.train("small-cnn", tinted(side, 12), val=3, **options)
    assert run.config.parts["overshoot"] == overshoot


def test_zooming_is_left_out_where_it_would_cut_off_the_class():
    pixels, labels = tinted(96, 240)
    assert zooming_is_safe(Images(pixels, labels))
    marked = torch.arange(240) % 2 * (labels == 0) == 1
    pixels[marked, :, :12] = 1  # a fourth class, which shows only along the top edge
    assert not zooming_is_safe(Images(pixels, labels.masked_fill(marked, 3)))


def test_zooming_is_left_out_where_the_class_is_a_size():
    labels, offsets = torch.arange(240) % 2, torch.arange(96) - 47.5
    discs = offsets.hypot(offsets[:, None]) < 18 + 8 * labels.view(-1, 1, 1, 1)
    assert not zooming_is_safe(Images(0.3 * torch.rand(240, 3, 96, 96) + 0.7 * discs, labels))


def glyphs(count, seed=0):
    """Two faint arrows that move about, and a third class that is easy to tell from them."""
    generator, labels = torch.Generator().manual_seed(seed), torch.arange(count) % 3
    pixels = 0.7 * torch.rand(count, 3, 32, 32, generator=generator)
    arrow = 0.3 * torch.ones(4, 4).tril()
    for image, label in zip(pixels, labels, strict=True):
        top, left = torch.randint(28, (2,), generator=generator)
        image[:, top : top + 4, left : left + 4] += (arrow, arrow.flip(1), 0)[label]
    pixels[labels == 2, :, 8:24] = 1
    return Images(pixels, labels)


@pytest.mark.parametrize("count", [45, 900])
def test_an_easy_class_does_not_vouch_for_two_that_mirroring_swaps(count):
    assert not any(mirroring_is_safe(glyphs(count, seed)) for seed in range(5))
    images = glyphs(count)
    assert mirroring_is_safe(Images(images.tensor(), images.labels // 2))


def test_mirroring_is_left_out_where_nothing_can_be_measured():
    assert not mirroring_is_safe(Images(torch.rand(300, 3, 32, 32), torch.arange(300) % 3))
    assert not mirroring_is_safe(Images(torch.zeros(4, 3, 32, 32), torch.arange(4) % 2))
    assert not mirroring_is_safe(Images(torch.rand(9, 3, 32, 32), torch.zeros(9).long()))
