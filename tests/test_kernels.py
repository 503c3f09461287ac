"""PyTorch lists each backend's kernels, so what a GPU would lack shows without one."""

from contextlib import nullcontext
from pathlib import Path

import pytest
import torchgen
import yaml
from torch.utils._python_dispatch import TorchDispatchMode
from toys import brief_methods, patterns, teacher_for, tiny_cnn

import unshaken
from unshaken import attacks, losses, models
from unshaken.acceleration.folding import Folded, foldable
from unshaken.runtime import Runtime

LIST = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
IMAGES, LABELS = patterns(8)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "aten" and not func.is_view and "empty" not in func.name():
            self.names.append(func.name().removeprefix("aten::"))
        return func(*args, **kwargs or {})


@pytest.fixture(scope="module")
def has_kernel():
    listed = yaml.load(LIST.read_text("utf-8"), yaml.CSafeLoader)
    entries = {entry["func"].partition("(")[0]: entry for entry in listed}

    def has(backend, name):
        entry = entries[name]
        keys = {key.strip() for group in entry.get("dispatch", ()) for key in group.split(",")}
        keys |= {"CPU", "CUDA"} if "ufunc_inner_loop" in entry else set()
        delegate = entry.get("structured_delegate")
        everywhere = not (keys or delegate) or any(key.startswith("Composite") for key in keys)
        return everywhere or backend in keys or bool(delegate and has(backend, delegate))

    return has


def test_cuda_and_apples_gpus_have_a_kernel_for_every_call(has_kernel, victim, monkeypatch):
    monkeypatch.setattr(losses, "USES_SVD", ())
    monkeypatch.setattr(Runtime, "shortcuts", lambda _: nullcontext())
    options = {"eps": 0.1, "val": (IMAGES, LABELS), "epochs": 1, "batch_size": 4, "progress": False}
    with Calls() as calls:
        for method in brief_methods().values():
            unshaken.train(
                tiny_cnn(), (IMAGES, LABELS), method=method, teacher=teacher_for(method), **options
            )
        for augment in "crop-flip", "zoom-flip":
            unshaken.train("resnet18-x0.1", (IMAGES, LABELS), augment=augment, **options)
        for norm, eps in ("linf", 0.1), ("l2", 1.0):
            brief = [
                attacks.named(name, steps=2)
                for name in attacks.ATTACKS.keys() - {"fgsm", "transfer"}
            ]
            unshaken.evaluate(
                victim[0], victim[1:], eps=eps, norm=norm, suite=[*brief, "standard"], limit=8
            )
    assert len(used := set(calls.names)) > 100 and not has_kernel("MPS", "_cudnn_rnn")
    assert [(on, name) for on in ("CUDA", "MPS") for name in used if not has_kernel(on, name)] == []


def count_calls(work):
    with Calls() as calls:
        work()
    return len(calls.names)


@pytest.mark.parametrize("method", ["fast", "nuat-wa"])
def test_optimisers_and_averages_take_no_more_kernels_for_more_layers(method):
    counts = []
    for depth in 16, 28:
        model = models.build(f"wrn-{depth}-1", (3, 8, 8), 10)
        trainer = unshaken.Trainer(model, method, eps=0.1, batches=9)
        trainer.step(IMAGES, LABELS)
        updates = [
            lambda a=a, t=trainer: a.update(t.clock) for a in [trainer.hooks.get("averaging")] if a
        ]
        counts.append(sum(map(count_calls, [trainer.optimiser.step, *updates])))
    assert counts[0] == counts[1]


def test_folding_takes_one_kernel_for_each_layer_and_five_in_all():
    model = models.build("resnet18-x0.1", (3, 8, 8), 10)
    assert count_calls(Folded(model, foldable(model, IMAGES)).refresh) == 20 + 5
