"""One process of a team, for test_teams.py. Alone, it gives the results to compare with."""

import os
import sys

import torch
from toys import patterns, tiny_cnn

import unshaken
from unshaken.training.presets import PRESETS

# 66 images make two groups of the nuclear norm, and the last 3 leave one process without any.
DATA = patterns(135, noise=0.3)
OPTIONS = {
    "val": patterns(11, seed=1),
    "eps": 0.1,
    "epochs": 3,
    "batch_size": 66,
    "augment": "crop-flip",
}


def noise(like):
    """From 0 to 1, and decided by each image alone, whichever process has it."""
    places = torch.arange(like[0].numel()).view(like.shape[1:])
    return (1e4 * (977 * like + places).sin()) % 1


def train_all():
    unshaken.Threat.uniform = lambda threat, x, size=1: size * threat.eps * (2 * noise(x) - 1)
    unshaken.Threat.corner = lambda threat, x, size=1: size * threat.eps * (noise(x) - 0.5).sign()
    torch.randn_like = lambda x: noise(x) - 0.5
    results = {}
    for name in PRESETS:
        method = unshaken.method(name, watchdog=None, selection={"steps": 2})
        latest = []
        model = tiny_cnn(norm=False).double()
        run = unshaken.train(
            model, DATA, method=method, **OPTIONS, callbacks=latest.append, progress=False
        )
        results[name] = (
            run.history,
            run.model.state_dict(),
            latest and latest[-1].model.state_dict(),
        )
    return results


def train_with_batch_norm():
    """From different starting weights, as a script that forgot its seed would have."""
    model = tiny_cnn(seed=int(os.environ.get("RANK", 0)))
    method = unshaken.method("fast", watchdog={"every": 1}, averaging={})
    return unshaken.train(
        model, DATA, method=method, **OPTIONS | {"epochs": None, "minutes": 0.01}
    ).model


def evaluate():
    linear = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 10, bias=False))
    linear[1].weight.data = patterns(10, noise=0)[0][patterns(10)[1].argsort()].flatten(1) - 0.5
    out = f"audit-{os.environ.get('WORLD_SIZE', 1)}"
    result = unshaken.evaluate(linear.eval(), DATA, eps=0.12, suite="quick", out=out)
    return result.robust, result.robust_accuracy, len(result.adversarial)


if __name__ == "__main__":
    results = {"evaluation": evaluate(), "batch norm": train_with_batch_norm().state_dict()}
    torch.save(results | train_all(), f"{sys.argv[1]}-{os.environ.get('RANK', 0)}.pt")
