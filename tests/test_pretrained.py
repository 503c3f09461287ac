"""Models from hubs, their preprocessing and labels, and weights from files."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
import torchvision
import transformers
from conftest import SHARED
from PIL import Image
from torch.testing import assert_close
from toys import Around, patterns, same_weights, save_folder, tiny_cnn

import unshaken
from unshaken import InputError
from unshaken.models import ModelSpec, Preprocessing

QUICK = {"eps": 0.02, "epochs": 2, "progress": False}


@pytest.fixture
def photos():
    if not (SHARED / "data/photos").is_dir():
        pytest.skip("the photos are not in ../shared")
    return SHARED / "data/photos/val"


@pytest.fixture
def tiny_vit():
    """A Hugging Face folder: a transformer with LayerNorm, dropout and an unusual deviation."""
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(
        **sizes,
        intermediate_size=16,
        image_size=8,
        patch_size=4,
        hidden_dropout_prob=0.1,
        id2label=dict(enumerate(["cat, puss", "crane", "crane", "fly"])),
    )
    model = transformers.ViTForImageClassification(config).eval()
    model.save_pretrained("vit")
    steps = {
        "size": {"height": 8, "width": 8},
        "image_mean": [0.1, 0.2, 0.3],
        "image_std": [0.7] * 3,
    }
    transformers.ViTImageProcessor(**steps).save_pretrained("vit")
    return model


def their_timm(name):
    model = timm.create_model(name, pretrained=True).eval()
    steps = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    return lambda picture: model(steps(picture)[None])


def their_hf(name):
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    steps = transformers.AutoImageProcessor.from_pretrained(name)
    return lambda picture: model(**steps(picture, return_tensors="pt")).logits


@pytest.mark.parametrize(
    ("name", "theirs"),
    [("timm:resnet18.a1_in1k", their_timm), ("hf:microsoft/resnet-50", their_hf)],
)
def test_a_published_model_answers_as_its_own_pipeline_does(name, theirs, photos):
    files = [sorted((photos / kind).iterdir())[0] for kind in ("ants", "bees")]
    reference = theirs(name.partition(":")[2])
    for file, answer in zip(files, unshaken.predict(name, files), strict=True):
        with torch.no_grad():
            probability, label = reference(Image.open(file).convert("RGB")).softmax(1).max(1)
        assert answer.label == label and answer.probability == pytest.approx(probability, abs=0.02)
    result = unshaken.evaluate(name, photos, eps=0, limit=6)
    assert [row["label"] for row in result.per_class] == [309, 310]  # bee and ant, among 1,000
    assert result.clean_accuracy >= 0.5 and result.adversarial.shape[1:] == (3, 224, 224)


def test_fine_tuning_replaces_the_head_and_keeps_the_rest(photos):
    options = {"image_size": 96, "limit": 16, "val": 4, "epochs": 1, "eps": "4/255", "out": "run"}
    run = unshaken.train("timm:resnet18.a1_in1k", photos, **options)
    original = timm.create_model("resnet18.a1_in1k", pretrained=True)
    assert run.model.network.fc.out_features == 2 and run.config.mean == (0.485, 0.456, 0.406)
    assert_close(run.model.network.conv1.weight, original.conv1.weight, atol=0.05, rtol=0)
    assert run.history[0]["train_accuracy"] > 0.85  # the new head starts at the class means
    assert run.config.lr == 0.01 and run.config.parts["warmup"] > 0
    assert same_weights(unshaken.load("run"), run.model)


def test_the_budget_warms_up():
    reach = []

    def spy(step):
        reach.append(float((step.images["adversarial"] - step.images["clean"]).abs().max()))
        return torch.zeros(())

    method = unshaken.method("at", warmup=0.5).adding(spy)
    unshaken.train(tiny_cnn(), patterns(40), method=method, eps=0.1, epochs=8)
    assert reach == pytest.approx([0, 0.025, 0.05, 0.075, 0.1, 0.1, 0.1, 0.1], abs=1e-6)


def test_a_transformer_trains_and_reopens_in_a_new_process_without_its_source(tiny_vit):
    images, labels = patterns(200, 2)
    run = unshaken.train("hf:vit", (images, labels), **QUICK | {"epochs": 4, "lr": 0.01}, out="run")
    assert run.history[-1]["val_clean_accuracy"] > 0.9
    Path("vit").rename("gone")
    torch.save(images[:4], "x.pt")
    script = "import torch, unshaken; print(unshaken.load('run')(torch.load('x.pt')).tolist())"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    mean = torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1)
    assert_close(
        torch.tensor(json.loads(printed)), run.model.network((images[:4] - mean) / 0.7).logits
    )


def test_a_stored_blueprint_cannot_ask_for_code(tiny_vit):
    blueprint = ModelSpec("hf:vit").card.blueprint
    blueprint |= {"_attn_implementation": "someone/kernel", "attn_implementation": "someone/kernel"}
    spec = ModelSpec("hf:vit.untrained", mean=0, std=1, blueprint=blueprint)
    assert spec.for_training((3, 8, 8), 2).network.config._attn_implementation in (
        "sdpa",
        "eager",
    )


def test_a_hugging_face_module_is_taken_as_it_is(tiny_vit):
    images, _ = patterns(10)
    labels = tiny_vit(images).logits.argmax(1)
    assert (
        unshaken.evaluate(tiny_vit, (images, labels), eps=0.01, suite="quick").clean_accuracy == 1
    )
    assert len(unshaken.train(tiny_vit, patterns(40, 4), **QUICK).history) == 2


@pytest.mark.parametrize(
    ("folders", "labels", "expected"),
    [
        (["Flies", "puss"], None, [3, 0]),
        (["bird", "cats"], {"bird": 2}, [2, 0]),
        (["a", "b"], {"a": "fly", "b": "3"}, [3, 3]),
        (["1", "3"], None, [1, 3]),
        (["cat", "crane"], None, "class 1 .* or 2"),
        (["cat", "dog"], None, "Cannot place 'dog'"),
        (["cat", "dog"], {"dog": 4}, "no class 4"),
        (["cat", "fly"], {"dgo": 1}, "labels names 'dgo'"),
    ],
)
def test_folder_names_are_matched_to_the_models_labels(folders, labels, expected, tiny_vit):
    save_folder("data", patterns(2)[0], torch.arange(2), folders)
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            unshaken.evaluate("hf:vit", "data", eps=0, labels=labels)
    else:
        assert unshaken.evaluate("hf:vit", "data", eps=0, labels=labels).labels.tolist() == expected


def test_a_model_without_names_takes_folders_in_order_only_if_they_are_all_there(victim, command):
    model, images, labels = victim
    save_folder("data", images, labels, "abcdefghij")
    save_folder("few", images[labels > 7], labels[labels > 7], "abcdefghij")
    torch.save(model.state_dict(), "net.pt")
    line = "eval toys:tiny_cnn --weights net.pt --eps 0 --json --data"
    assert json.loads(command(f"{line} data")[1])["clean_accuracy"] > 0.9
    assert command(f"{line} few")[0] == 2
    Path("few/j").rename("few/no")
    Path("map.yaml").write_text("i: 8\nno: 9")
    for mapping in "i=8,no=9", "map.yaml":
        assert json.loads(command(f"{line} few --labels {mapping}")[1])["clean_accuracy"] > 0.9
    swapped = json.loads(command(f"{line} few --labels i=9,no=8")[1])
    shifted = unshaken.evaluate(
        model, "data", eps=0, labels=dict(zip("bcdefghija", range(10), strict=True))
    )
    assert swapped["clean_accuracy"] < 0.1 and "order of the labels" in shifted.findings[0]


def test_a_built_in_deviation_does_not_change_the_robust_count(victim):
    model, images, labels = victim
    standardised = Around(model, before=lambda x: x * 0.25 + 0.5)
    plain = unshaken.evaluate(model, (images, labels), eps=0.1)
    wrapped = unshaken.evaluate(standardised, (images, labels), eps=0.1, mean=0.5, std=0.25)
    assert 0 < plain.robust.sum() == wrapped.robust.sum() < 120


def test_a_run_with_its_own_mean_reopens_from_the_bare_network():
    run = unshaken.train(tiny_cnn(), patterns(60), mean=[0.9, 0.1, 0.3], std=3, out="run", **QUICK)
    images = patterns(5)[0]
    for again in tiny_cnn(seed=3), run.model:
        assert torch.equal(unshaken.load("run", model=again)(images), run.model(images))


@pytest.mark.parametrize(
    ("scaling", "message"),
    [
        ({"mean": [124, 116, 104]}, "divide by that"),
        ({"std": 0}, "greater than 0"),
        ({"mean": "0,5"}, "2 values"),
    ],
)
def test_a_mistaken_mean_or_deviation_is_refused(scaling, message):
    with pytest.raises(InputError, match=message):
        unshaken.train(tiny_cnn(), patterns(60), **scaling, **QUICK)


def test_torchvision_takes_its_preprocessing_and_a_weights_file(monkeypatch):
    original = torchvision.models.squeezenet1_1().eval()
    monkeypatch.setattr(
        torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: original.state_dict()
    )
    spec, images = ModelSpec("torchvision:squeezenet1_1"), torch.rand(2, 3, 32, 32)
    standardised = torchvision.transforms.functional.normalize(
        images, spec.card.mean, spec.card.std
    )
    assert_close(spec.as_saved((3, 32, 32))(images), original(standardised))
    assert (spec.preprocessing.resize.kept, spec.preprocessing.class_names[310]) == (0.875, "ant")
    tuned = spec.for_training((3, 32, 32), 7).network
    assert same_weights(tuned.features, original.features)
    torch.save(tuned.state_dict(), "seven.pt")
    mine = ModelSpec("torchvision:squeezenet1_1", "seven.pt")
    assert same_weights(mine.as_saved((3, 32, 32)).network, tuned)
    assert (
        mine.saved_preprocessing(7) == spec.preprocessing.but(class_names=None) != Preprocessing()
    )


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("timm:resnet18x", "Did you mean 'resnet18"),
        ("torchvision:resnet19", "Did you mean 'resnet1"),
        ("timm:resnet18.untrained", "untrained network"),
        ("model.onnx", "does not exist"),
    ],
)
def test_a_bad_name_is_explained(name, message):
    with pytest.raises(InputError, match=message):
        unshaken.evaluate(name, patterns(4), eps=0.1, image_size=32)
