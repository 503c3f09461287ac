"""What a user's model does inside its forward pass must not change what is trained or attacked."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
from toys import patterns, tiny_cnn

import unshaken

DATA = patterns(200)
QUICK = {"eps": 0.02, "epochs": 3, "batch_size": 20, "progress": False}


class Calling(nn.Module):
    def __init__(self, call, network):
        super().__init__()
        self.call, self.network = call, network

    def forward(self, images):
        return self.call(self.network, images)


@torch.autocast("cpu", torch.bfloat16)
def decorated(network, images):
    return network(images)


def in_a_block(network, images):
    with torch.autocast("cpu", torch.bfloat16):
        return network(images)


@pytest.mark.parametrize("call", [decorated, in_a_block])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_model_with_its_own_autocast_learns(call, precision):
    model = Calling(call, tiny_cnn(norm=False))
    with torch.autocast("cpu", torch.bfloat16):  # the caller's own must not matter either
        run = unshaken.train(model, DATA, precision=precision, **QUICK)
        assert torch.is_autocast_enabled("cpu")
    assert run.history[-1]["val_clean_accuracy"] > 0.9


def nested(network, images):
    def block(x):
        return network[2:](checkpoint(network[:2], x, use_reentrant=True))

    return checkpoint(block, images, use_reentrant=False)


CHECKPOINTS = {
    "plain": lambda network, x: checkpoint(network, x, use_reentrant=False),
    "re-entrant": lambda network, x: checkpoint(network, x, use_reentrant=True),
    "sequential": lambda network, x: checkpoint_sequential(network, 2, x, use_reentrant=True),
    "nested": nested,
    "only in training": lambda network, x: (
        checkpoint(network, x, use_reentrant=True) if network.training else network(x)
    ),
}


@pytest.mark.parametrize("form", CHECKPOINTS)
def test_checkpointing_leaves_a_blurred_attack_as_it_is(form, victim):
    model, images, labels = victim
    saving = Calling(CHECKPOINTS[form], copy.deepcopy(model)).eval()
    found, expected = (
        unshaken.attack(each, images, labels, eps=0.05, steps=5, blur=1) for each in (saving, model)
    )
    assert torch.equal(found, expected)
    assert unshaken.evaluate(saving, (images, labels), eps=0.1).findings == []


@pytest.mark.parametrize("form", CHECKPOINTS)
def test_checkpointing_leaves_training_as_it_is(form):
    network = tiny_cnn(norm=False)
    found, expected = (
        unshaken.train(model, DATA, precision="float32", **QUICK).model
        for model in (Calling(CHECKPOINTS[form], network), network)
    )
    assert_close(found.network.state_dict(), expected.state_dict())
