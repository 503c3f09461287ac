"""Weights load however they were saved, and no code in the file ever runs."""

import pickle
import tarfile
from argparse import Namespace
from collections import OrderedDict, defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close
from toys import codes, patterns, same_weights, tiny_cnn

import unshaken
from unshaken import InputError
from unshaken.models import ModelSpec

SHAPE, IMAGES = (3, 8, 8), patterns(6)[0]
MEAN, STD = torch.tensor([0.4, 0.5, 0.6]), torch.tensor([0.2, 0.3, 0.25])


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


class Settings(dict):
    pass


class Slotted:
    __slots__ = ("weights",)

    def __init__(self, weights):
        self.weights = weights


def under(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def in_a_loop(state):
    holder = Namespace(state=state, losses=[np.float32(1)])
    holder.losses.append(holder)
    return holder


def opened(file="w", network=None, **options):
    return ModelSpec(network or tiny_cnn(seed=2), file, **options).as_saved(SHAPE).eval()


LAYOUTS = {
    "plain": lambda state: state,
    "parallel": lambda state: {"state_dict": under("module.", state)},
    "compiled": lambda state: under("_orig_mod.", state),
    "flags": lambda state: {"epoch": 3, "args": Namespace(lr=1, out=Path("a")), "model": state},
    "numpy": lambda state: {"net": state, "best": np.mean([1.0]), "rng": np.random.get_state()},
    "odd arrays": lambda state: {"net": state, "a": np.zeros((0, 3)), "b": np.ones(2, "g")},
    "with its loss": lambda state: state | {"criterion.weight": torch.ones(10)},
    "objects": lambda state: {"g": state, "x": [Trap(), Settings(a=1), defaultdict(list), {1}]},
    "own dict": lambda state: Settings(run=Settings(state)),
    "slots": Slotted,
    "loop": in_a_loop,
    "list": lambda state: {"state_dict": [state], "epoch": 3},
    "tuple": lambda state: (7, under("system.backbone.", state), {"state": {0: torch.ones(3)}}),
    "arrays": lambda state: {key: value.numpy() for key, value in state.items()},
    "profiled": lambda state: state | {"0.total_ops": torch.zeros(1)},
    "old": lambda state: {key: value for key, value in state.items() if "tracked" not in key},
    "whole module": lambda _: tiny_cnn(seed=1),
}
WRITERS = {
    "zip": lambda saved: torch.save(saved, "w"),
    "legacy": lambda saved: torch.save(saved, "w", _use_new_zipfile_serialization=False),
    "protocol 5": lambda saved: torch.save(saved, "w", pickle_protocol=5),
    "pickle": lambda saved: Path("w").write_bytes(pickle.dumps(saved)),
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_weights_are_found_in_any_checkpoint(layout, writer):
    WRITERS[writer](LAYOUTS[layout](tiny_cnn(seed=1).state_dict()))
    assert same_weights(opened(), tiny_cnn(seed=1)) and not Path("ran").exists()


def test_other_files_of_weights_load():
    saved = tiny_cnn(seed=1)
    save_file(saved.state_dict(), "a")
    torch.jit.script(saved).save("b")
    np.savez("c.npz", **saved.state_dict())
    assert all(same_weights(opened(file), saved) for file in ("a", "b", "c.npz"))


def test_the_network_may_be_wrapped_where_the_saved_one_was_not():
    torch.save(tiny_cnn(seed=1).state_dict(), "w")
    assert same_weights(opened(network=nn.Sequential(tiny_cnn()))[0], tiny_cnn(seed=1))


def test_several_sets_of_weights_are_named_and_can_be_chosen():
    live, average = tiny_cnn(seed=1), tiny_cnn(seed=3)
    torch.save({"ema": under("module.", average.state_dict()), "model": live.state_dict()}, "w")
    assert same_weights(opened(), live) and same_weights(opened("w:ema"), average)
    quick = {"data": patterns(4), "eps": 0.0}
    found = unshaken.evaluate(tiny_cnn().eval(), weights="w", **quick).findings
    assert found[0].code == "several-weights" and "write w:ema.module" in found[0]
    assert "several-weights" not in codes(unshaken.evaluate(tiny_cnn(), weights="w:model", **quick))
    with pytest.raises(InputError, match=r"under 'model', 'ema\.module'"):
        opened("w:best")


def madry(state):
    saved = under("module.model.", state) | under("module.attacker.model.", state)
    for place in "module.normalizer.", "module.attacker.normalize.":
        saved |= {f"{place}new_mean": MEAN.view(3, 1, 1), f"{place}new_std": STD.view(3, 1, 1)}
    return {"model": saved}


@pytest.mark.parametrize(
    "layout",
    [
        madry,
        lambda state: {"0.mean": MEAN, "0.std": STD} | under("1.", state),
        lambda state: {"state_dict": state, "mean": MEAN, "std": STD},
        lambda _: nn.Sequential(
            torchvision.transforms.Normalize(MEAN.tolist(), STD.tolist()), tiny_cnn(seed=1)
        ),
        lambda state: state | {"mu": MEAN.view(1, 3, 1, 1), "sigma": STD.view(1, 3, 1, 1)},
        lambda state: {"pixel_mean": 255 * MEAN, "pixel_std": 255 * STD} | under("net.", state),
    ],
)
def test_a_standardising_layer_beside_the_network_is_applied(layout):
    network = tiny_cnn(seed=1).eval()
    torch.save(layout(network.state_dict()), "w")
    assert_close(opened()(IMAGES), network(unshaken.Standardise(MEAN, STD)(IMAGES)))
    assert_close(opened(mean=0, std=1)(IMAGES), network(IMAGES))
    run = unshaken.train(tiny_cnn(), patterns(40), weights="w", eps=0.01, epochs=1, out="run")
    assert run.config.mean == pytest.approx(MEAN.tolist())
    assert_close(unshaken.load("run", model=tiny_cnn())(IMAGES), run.model(IMAGES))


def test_other_means_are_not_taken_for_one():
    network = tiny_cnn(seed=1).eval()
    loss = {"mean": torch.tensor(0.3), "std": torch.tensor(0.1)}
    results = {"results": {"mean": MEAN.numpy(), "std": STD.numpy()}, "mean_losses": MEAN}
    state = under("net.", network.state_dict()) | under("loss_stats.", loss)
    torch.save({"model": state, "val": loss, **loss, **results}, "w")
    assert_close(opened()(IMAGES), network(IMAGES))


def test_a_network_that_standardises_itself_is_not_standardised_again():
    network = nn.Sequential(unshaken.Standardise(MEAN, STD), tiny_cnn(seed=1)).eval()
    state = network.state_dict()
    torch.save({"state_dict": state, "ema": state, "mean": MEAN, "std": STD}, "w")
    for weights in "w", "w:ema":
        blank = nn.Sequential(unshaken.Standardise([0] * 3, [1] * 3), tiny_cnn())
        assert_close(opened(weights, blank)(IMAGES), network(IMAGES))


def test_weights_that_are_left_out_are_named():
    state = tiny_cnn(seed=1).state_dict()
    torch.save(under("backbone.", state) | {"projector.weight": torch.ones(4, 4)}, "w")
    torch.save(state | under("ema.", tiny_cnn(seed=3).state_dict()), "flat")
    for file, code in ("w", "unused-weights"), ("flat", "several-weights"):
        (spec := ModelSpec(network := tiny_cnn(), file)).as_saved(SHAPE)
        assert codes(spec) == [code] and same_weights(network, tiny_cnn(seed=1))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_layer_converts_its_own_old_names():
    old = nn.Sequential(nn.Flatten(), nn.utils.weight_norm(nn.Linear(192, 4)))
    torch.save({"model": old.state_dict()}, "w")
    new = nn.Sequential(nn.Flatten(), nn.utils.parametrizations.weight_norm(nn.Linear(192, 4)))
    assert_close(opened(network=new)(IMAGES), old(IMAGES))


def with_tar(path):
    with tarfile.open(path, "w") as archive:
        archive.add(__file__, "storages")


def cut_off(save):
    return lambda path: (
        save(tiny_cnn().state_dict(), path) or path.write_bytes(path.read_bytes()[:3000])
    )


def saved(value):
    return lambda path: torch.save(value(tiny_cnn().state_dict()), path)


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda p: p.write_text("\n<!DOCTYPE html><html>Sign in"), "is a web page"),
        (lambda p: p.write_text("version https://git-lfs.github.com/"), "is only a pointer"),
        (lambda p: p.write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(99)), "is an HDF5 file"),
        (lambda p: p.write_bytes(b"\x08\x07\x12\x07pytorch"), "is an ONNX model"),
        (lambda p: p.write_text("epoch,loss"), "is a text file"),
        (with_tar, "is an archive"),
        (Path.mkdir, "is a folder"),
        (cut_off(torch.save), "is cut off"),
        (cut_off(save_file), "is cut off"),
        (Path.touch, "is cut off"),
        (saved(lambda _: {"model": Trap(), "epoch": 3}), "holds no state dict"),
        (saved(lambda _: tiny_cnn(classes=3).state_dict()), r"do not fit.*has shape \(3, 128\)"),
        (saved(lambda state: state | {"2.weight": MEAN}), "do not fit.*has no 2.weight"),
        (saved(lambda state: {"net": state, "normalize": {"w": MEAN}}), "holds normalize.w"),
        (saved(lambda state: {"0.m": MEAN, "0.s": STD} | under("1.", state)), "holds 0.m, 0.s"),
    ],
)
def test_a_refusal_names_the_true_cause(save, message):
    save(Path("net.pt"))
    with pytest.raises(InputError, match=rf"net\.pt {message}"):
        unshaken.evaluate(tiny_cnn(), patterns(4), eps=0.1, weights="net.pt")
    assert not Path("ran").exists()


def test_densenets_old_names_load(monkeypatch):
    original = torchvision.models.densenet121().eval()
    state = original.state_dict()
    old = OrderedDict(
        (key.replace("norm1", "norm.1").replace("conv2", "conv.2"), state[key])
        for key in state
        if "tracked" not in key
    )
    torch.save(old, "w")
    monkeypatch.setattr(
        torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: old.copy()
    )
    for weights in None, "w":
        model = ModelSpec("torchvision:densenet121", weights).as_saved((3, 32, 32))
        assert same_weights(model.network, original)


def test_an_mnasnet_loads_trains_and_opens_again(monkeypatch):
    state = torchvision.models.mnasnet0_5().state_dict()
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: state)
    data = patterns(20, 2, shape=(3, 32, 32))
    options = {"eps": 0.01, "epochs": 1, "image_size": 32, "out": "run"}
    run = unshaken.train("torchvision:mnasnet0_5", data, **options)
    assert same_weights(unshaken.load("run"), run.model)


@pytest.fixture
def vit():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(**sizes, intermediate_size=16, image_size=8, patch_size=4)
    model = transformers.ViTForImageClassification(config).eval()
    model.save_pretrained("vit")
    transformers.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained("vit")
    return model


def test_a_transformers_own_file_loads(vit):
    assert same_weights(opened("vit/model.safetensors", "hf:./vit.untrained").network, vit)


def test_a_run_opens_under_a_release_of_transformers_that_has_other_names(vit):
    run = unshaken.train("hf:./vit", patterns(20, 2), eps=0.01, epochs=1, out="run")
    weights = ModelSpec("hf:./vit", "run/best.safetensors")._weights
    assert weights.plain.keys() == load_file("vit/model.safetensors").keys()
    assert same_weights(unshaken.load("run"), run.model)
