"""The threat model and the loss functions, against their definitions."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from unshaken import InputError, Threat, losses
from unshaken.methods.parts.muon import MuonWithAdam, orthogonalise
from unshaken.parsing import format_eps, parse_eps
from unshaken.statistics import wilson_interval

threats = st.builds(Threat, st.floats(0, 0.9), st.sampled_from(["linf", "l2"]))
shapes = st.tuples(st.integers(1, 4), st.integers(1, 3), st.integers(1, 7), st.integers(1, 7))


@given(threats, shapes, st.sampled_from([1e-30, 0.01, 1, 1e6]))
def test_a_projection_lands_inside_and_then_stays_put(threat, shape, scale):
    images = torch.rand(shape)
    region = threat.around(images)
    points = region.project(images + scale * torch.randn(shape))
    order = np.inf if threat.norm == "linf" else 2
    assert (np.linalg.norm((points - images).flatten(1), order, axis=1) <= threat.eps + 1e-6).all()
    assert 0 <= points.min() <= points.max() <= 1
    assert_close(region.project(points), points)


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_the_l2_direction_does_not_depend_on_the_gradients_size(scale):
    gradient = torch.randn(4, 3, 5, 5)
    expected = F.normalize(gradient.flatten(1)).view_as(gradient)
    assert_close(Threat(1, "l2").direction(gradient * scale), expected)


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_noise_has_its_distribution(norm):
    threat, like = Threat(0.2, norm), torch.empty(20_000, 1, 1, 3)
    lengths = threat.length(threat.uniform(like))
    assert lengths.max() <= 0.2
    assert (lengths < 0.1).float().mean() == pytest.approx(0.5**3, abs=0.01)
    corners = threat.corner(like, 0.5)
    assert_close(threat.length(corners), torch.full((20_000,), 0.1))
    assert corners.sign().mean() == pytest.approx(0, abs=0.02)


@pytest.mark.parametrize("text", ["8/255", "0.5/255", "0.1", "0.031", "0"])
def test_budgets_read_back_as_they_were_written(text):
    assert format_eps(parse_eps(text)) == text


@pytest.mark.parametrize("eps", [-1, "8/0", "eight", "8/", float("nan"), float("inf"), True, None])
def test_what_is_not_a_budget_is_refused(eps):
    with pytest.raises(InputError, match="eps must be a number"):
        parse_eps(eps)


@given(st.integers(1, 200), st.integers(2, 100))
def test_the_nuclear_norm_is_summed_over_groups_of_64(count, classes):
    a, b = torch.randn(2, count, classes, dtype=torch.float64)
    expected = sum(np.linalg.norm(group, "nuc") for group in (a - b).split(64)) / count
    assert losses.nuclear_norm(a, b).item() == pytest.approx(expected)


def test_the_nuclear_norm_has_the_smallest_gradient_where_it_is_not_smooth():
    u, v = F.normalize(torch.randn(20), dim=0), F.normalize(torch.randn(10), dim=0)
    for size in 0.0, 3.0:
        difference = (size * u.outer(v)).requires_grad_()
        losses.nuclear_norm(difference, torch.zeros(20, 10)).backward()
        assert_close(difference.grad, bool(size) * u.outer(v) / 20)


def test_the_nuclear_norm_passes_a_nan_on():
    assert losses.nuclear_norm(torch.full((4, 3), torch.nan), torch.zeros(4, 3)).isnan()


def test_kl_is_finite_for_logits_far_apart():
    logits = torch.tensor([[[200.0, 0]], [[0, 200]]], requires_grad=True)
    divergence = losses.kl_divergence(*logits)
    divergence.backward()
    assert divergence.item() == pytest.approx(200)
    assert logits.grad.isfinite().all()


def test_the_attacks_cross_entropy_keeps_its_direction_on_a_confident_model():
    logits, labels = torch.randn(50, 7), torch.randint(7, (50,))
    assert_close(
        losses.cross_entropy(logits, labels), F.cross_entropy(logits, labels, reduction="none")
    )
    confident = torch.tensor([[30.0, 0]], requires_grad=True)
    losses.cross_entropy(confident, torch.tensor([0])).backward()
    assert_close(F.normalize(confident.grad * 1e10), F.normalize(torch.tensor([[-1.0, 1]])))


@pytest.mark.parametrize("shape", [(16, 200), (200, 16), (9, 40)])
def test_muon_keeps_the_singular_vectors_and_evens_out_their_values(shape):
    matrix = torch.randn(shape)
    u, _, vh = torch.linalg.svd(matrix, full_matrices=False)
    core = u.T @ orthogonalise(matrix[None])[0] @ vh.T
    assert_close(core, core.diag().diag(), atol=1e-3, rtol=0)
    assert 0.6 < core.diag().min() <= core.diag().max() < 1.25


@pytest.mark.parametrize("rank", [1, 8, 64])
def test_muon_is_accurate_in_float32_on_gradients_of_low_rank(rank):
    matrices = torch.randn(2, 64, rank) @ torch.randn(2, rank, 576)
    exact = orthogonalise(matrices.double())
    assert (orthogonalise(matrices) - exact).norm() < 1e-3 * exact.norm()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_muon_moves_each_weight_by_its_own_equation(layout):
    shapes = [(6, 4, 3, 3), (6, 4, 3, 3), (8, 2, 1, 1), (5, 7)]
    weights = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    weights[:3] = [weight.to(memory_format=layout) for weight in weights[:3]]
    expected, velocities = [weight.clone() for weight in weights], [0] * len(weights)
    optimiser = MuonWithAdam(weights, [], 0.1, momentum=0.9, weight_decay=0.5, bfloat16=False)
    for _ in range(2):
        for i, weight in enumerate(weights):
            weight.grad = gradient = torch.randn_like(weight)
            velocities[i] = 0.9 * velocities[i] + 0.1 * gradient
            ahead = (0.9 * velocities[i] + 0.1 * gradient).flatten(1)
            u, s, vh = torch.linalg.svd(ahead / ahead.norm(), full_matrices=False)
            for _ in range(3):
                s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
            step = 0.2 * max(ahead.shape) ** 0.5 * (u * s) @ vh
            expected[i] = 0.95 * expected[i] - 0.1 * step.view(weight.shape)
        optimiser.step()
    assert_close(weights, expected)


def test_the_interval_is_wilsons():
    assert wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)  # Newcombe, 1998
    assert wilson_interval(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)
