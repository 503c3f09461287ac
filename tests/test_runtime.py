"""The tuned path computes what the plain one does."""

import copy
import json
import os
import platform
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from toys import Around, patterns, tiny_cnn

from unshaken.attacks.blur import blurred
from unshaken.runtime import Runtime, hardware

pairs = st.tuples(st.integers(1, 5), st.integers(1, 5))


def gradients(runtime, model, images):
    images = runtime.place(images).requires_grad_()
    logits = runtime.forward(model, images)
    found = torch.autograd.grad(logits.sin().sum(), [images, *model.parameters()])
    return logits, *found


@given(st.integers(1, 4), pairs, st.integers(2, 4), pairs, pairs)
def test_the_shortcuts_give_the_exact_gradients(channels, kernel, stride, padding, extra):
    conv = nn.Conv2d(channels, 6, kernel, stride, tuple(side - 1 for side in padding))
    model = nn.Sequential(conv, nn.ReLU(inplace=True), nn.Flatten()).double()
    images = torch.rand(3, channels, 5 + extra[0], 5 + extra[1], dtype=torch.float64)
    tuned = Runtime.tuned(tuned_model := copy.deepcopy(model), images)
    assert tuned.channels_last == (kernel != (1, 1))
    assert_close(
        gradients(tuned, tuned_model, images), gradients(Runtime(images.device), model, images)
    )


@pytest.mark.parametrize(("shape", "channels_last"), [((-1, 128), True), ((-1, 4, 32), False)])
def test_a_model_that_reshapes_with_view_gets_a_layout_it_can_take(shape, channels_last):
    model, images = Around(tiny_cnn()[:3], after=lambda x: x.view(shape).flatten(1)), patterns(4)[0]
    expected = model(images)
    runtime = Runtime.tuned(model, images, "float32")
    assert runtime.channels_last == channels_last
    assert_close(runtime.forward(model, runtime.place(images)), expected)


@pytest.mark.parametrize("capable", [False, True])
def test_reduced_precision_follows_the_hardware(capable, monkeypatch):
    monkeypatch.setattr(hardware, "has_bfloat16", lambda _: capable)
    assert Runtime.tuned(tiny_cnn(), patterns(2)[0]).bfloat16 == capable


ACTIVATIONS = {
    "relu": nn.ReLU(),
    "relu in place": nn.ReLU(inplace=True),
    "relu in place on a view": lambda x: x.view(-1, 2, 2).relu_().view(-1, 4),
    "silu": nn.SiLU(),
    "silu in place": nn.SiLU(inplace=True),
    "prelu": nn.PReLU().requires_grad_(False),
    "log-sigmoid": nn.LogSigmoid(),
    "softsign": nn.Softsign(),
    "clamp": lambda x: x.clamp(min=0),
    "mask": lambda x: x * (x > 0).float(),
    "where": lambda x: torch.where(x > 0, x, torch.zeros_like(x)),
    "maximum": lambda x: torch.max(x, torch.zeros_like(x)),
    "abs": lambda x: (x + x.abs()) / 2,
    "sigmoid by hand": lambda x: 1 / (1 + torch.exp(-x)),
    "swish in place": lambda x: x.mul_(x.sigmoid()),
    "softplus by hand": lambda x: (1 + x.exp()).log(),
    "gelu by hand": lambda x: 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.04 * x**3))),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_the_blur_changes_the_gradient_and_not_the_output(name, traced):
    activation = ACTIVATIONS[name]
    x = torch.tensor([[-3.0, -0.5, 0.5, 4.0]] * 2, requires_grad=True)
    model = torch.jit.trace(activation, x.detach().clone()) if traced else activation
    y = blurred(model, 0.5)(x * 1)  # half of a mean size of 2
    assert torch.equal(y, activation(x * 1))
    secant = (activation(x + 1) - activation(x - 1)) / 2
    assert_close(torch.autograd.grad(y.sum(), x)[0], secant)


@pytest.mark.parametrize(
    "layer",
    [
        lambda x: (x - x.mean(1, True)) / (x.var(1, keepdim=True) + 1e-5).sqrt(),
        lambda x: x.exp() / x.exp().sum(1, True),
        lambda x: x * x.mean(1, True),
    ],
    ids=["layer norm", "softmax", "gate"],
)
def test_the_blur_leaves_alone_what_is_no_activation(layer):
    x, weights = torch.randn(3, 5, requires_grad=True), torch.randn(3, 5)
    gradients = [torch.autograd.grad(f(x * 1), x, weights)[0] for f in (blurred(layer, 2), layer)]
    assert_close(*gradients)


def test_a_shortcut_around_a_blurred_activation_keeps_its_gradient():
    x = torch.tensor([[-3.0, -0.5, 0.5, 4.0]] * 2, requires_grad=True)
    y = blurred(lambda x: torch.cat([x.relu(), x], 1), 0.5)(x * 1)
    assert_close(torch.autograd.grad(y.sum(), x)[0][0], 1 + torch.tensor([0, 0.25, 0.75, 1]))


@pytest.mark.parametrize(
    "activation", [torch.relu, torch.nn.LeakyReLU(0.1), torch.nn.ReLU6(), torch.nn.PReLU()]
)
def test_a_narrow_blur_still_acts_in_bfloat16(activation):
    x = torch.tensor([[-2.0, -0.004, 2.0, 0.0]] * 2, dtype=torch.bfloat16, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        y = blurred(activation, 0.008)(x * 1)
    exact = x.detach().float()
    secant = (activation(exact + 0.008) - activation(exact - 0.008)) / 0.016
    assert_close(torch.autograd.grad(y.sum(), x)[0].float(), secant, atol=0.01, rtol=0)


# Whether glibc maps a block by itself shows its threshold, and whether that still adapts.
ALLOCATOR = """
import ctypes, json, resource
from unshaken.runtime import reusing_memory
libc = ctypes.CDLL(None)
libc.malloc.restype = libc.realloc.restype = libc.sbrk.restype = ctypes.c_void_p

def mapped(megabytes, adapt=False):
    block = ctypes.c_void_p(libc.malloc(megabytes << 20))
    answer = block.value > libc.sbrk(0)
    libc.free(block if adapt else ctypes.c_void_p(libc.realloc(block, 1)))
    return answer

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    bytearray(64 << 20)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

before = [mapped(size) for size in (12, 24, 48)]
with reusing_memory():
    with reusing_memory():
        first = faults()
    again = faults()
after = [mapped(size) for size in (12, 24, 48)]
mapped(24, adapt=True)
adapts = not mapped(24)
with reusing_memory():
    gap, result = bytearray(100 << 20), bytearray(40 << 20)
    del gap
print(json.dumps([before, after, adapts, again < first / 10, mapped(48)]))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's heap is extended")
@pytest.mark.parametrize(
    ("variables", "mapped", "adapts"),
    [
        ({}, [True, True, True], True),
        ({"MALLOC_MMAP_THRESHOLD_": str(16 << 20)}, [False, True, True], False),
        ({"GLIBC_TUNABLES": "glibc.malloc.trim_threshold=1000000"}, [True, True, True], False),
    ],
)
def test_memory_is_reused_and_the_allocator_is_left_as_it_was(variables, mapped, adapts):
    command = [sys.executable, "-c", ALLOCATOR]
    out = subprocess.check_output(command, env=os.environ | variables)
    assert json.loads(out) == [mapped, mapped, adapts, True, True]
