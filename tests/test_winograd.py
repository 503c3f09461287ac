"""Winograd's convolution gives what the direct one does, and runs only where it pays."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import unshaken
from unshaken.runtime import Runtime, shortcuts, winograd

CPU = torch.device("cpu")
sizes = st.integers(1, 11)


@pytest.fixture(autouse=True)
def as_under_avx2(monkeypatch):
    monkeypatch.setattr(shortcuts, "HAS_SLOW_ARITHMETIC", True)


def wide_network(**options):
    torch.manual_seed(0)
    wide = nn.Conv2d(128, 128, **{"kernel_size": 3, "padding": 1} | options)
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 3)]
    return nn.Sequential(nn.Conv2d(3, 128, 1), wide, nn.ReLU(inplace=True), *head)


def pass_through(runtime, model, images):
    """Return the logits and every gradient, and the arithmetic that they took."""
    model, images = runtime.arrange(copy.deepcopy(model)), runtime.place(images).requires_grad_()
    with FlopCounterMode(display=False) as counter:
        logits = runtime.forward(model, images)
        logits.sin().sum().backward()
    return [logits, images.grad, *(p.grad for p in model.parameters())], counter.get_total_flops()


@given(st.sampled_from([3, 5]), st.tuples(sizes, sizes, sizes, sizes), sizes, st.booleans())
def test_outputs_and_gradients_equal_the_direct_ones(kernel, shape, outputs, biased):
    shapes = [shape, (outputs, shape[1], kernel, kernel), *[(outputs,)] * biased]
    given = [torch.randn(each, dtype=torch.float64, requires_grad=True) for each in shapes]
    ours = winograd.convolve(*given, *[None] * (not biased))
    direct = F.conv2d(*given, padding=kernel // 2)
    assert_close(ours, direct)
    assert_close(*(torch.autograd.grad(each.sin().sum(), given) for each in (ours, direct)))


@pytest.mark.parametrize("kernel", [3, 5])
def test_float32_keeps_five_digits_and_the_layout(kernel):
    images = torch.randn(2, 128, 7, 9).to(memory_format=torch.channels_last).requires_grad_()
    weight = torch.randn(128, 128, kernel, kernel)
    ours = winograd.convolve(images, weight, None)
    exact = F.conv2d(images.double(), weight.double(), padding=kernel // 2)
    assert (ours - exact).norm() < 1e-5 * exact.norm()
    for each in ours, *torch.autograd.grad(ours.sum(), images):
        assert each.is_contiguous(memory_format=torch.channels_last)


def test_a_wide_network_takes_under_half_the_arithmetic():
    model, images = wide_network(), torch.rand(16, 3, 8, 8)
    ours, our_flops = pass_through(Runtime(CPU, channels_last=True), model, images)
    direct, direct_flops = pass_through(Runtime(CPU), model, images)
    assert our_flops < direct_flops / 2
    assert_close(ours, direct, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"stride": 2},
        {"dilation": 2},
        {"groups": 2},
        {"padding": 0},
        {"padding": (1, 2)},
        {"padding_mode": "reflect"},
        {"kernel_size": (3, 5)},
        {"kernel_size": 7, "padding": 3},
    ],
)
def test_other_convolutions_stay_direct(options):
    model, images = wide_network(**options), torch.rand(16, 3, 8, 8)
    runtimes = Runtime(CPU, channels_last=True), Runtime(CPU)
    assert len({pass_through(runtime, model, images)[1] for runtime in runtimes}) == 1


def test_a_first_use_in_inference_mode_does_not_stop_later_gradients():
    winograd._tile_transforms.cache_clear()
    winograd._kernel_transform.cache_clear()
    images, weight = torch.ones(1, 1, 4, 4), torch.ones(1, 1, 3, 3)
    with torch.inference_mode():
        winograd.convolve(images, weight, None)
    winograd.convolve(images.requires_grad_(), weight.requires_grad_(), None).sum().backward()
    assert_close(weight.grad[0, 0], torch.tensor([3.0, 4, 3]).outer(torch.tensor([3.0, 4, 3])))


def test_only_the_models_own_convolution_decides_a_verdict(monkeypatch):
    """Here the attacks are shown wrong outputs, under which nearly every image looks broken."""
    model, images, calls = wide_network().eval(), torch.rand(256, 3, 8, 8), []
    labels = model(images).argmax(1)
    monkeypatch.setattr(
        winograd, "convolve", lambda x, w, _: calls.append(1) or -50 * F.conv2d(x, w, padding=1)
    )
    result = unshaken.evaluate(model, (images, labels), eps=1e-5, suite="quick", progress=False)
    assert calls
    assert result.robust.all()


def test_the_compiler_is_shown_direct_convolutions():
    graphs, runtime = [], Runtime(CPU, channels_last=True)
    torch.compiler.reset()
    forward = torch.compile(
        runtime.forward, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    forward(runtime.arrange(wide_network()), runtime.place(torch.rand(16, 3, 8, 8)))
    assert [node.target for node in graphs[0].graph.nodes].count(torch.conv2d) == 2
