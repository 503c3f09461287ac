"""One process of a job in test_distributed.py. Run alone, it gives the results to compare with."""

import os
import sys

import torch
import torch.nn.functional as F
from toys import UNDER_LINF, patterns, teacher_for, tiny_cnn

import unshaken

# 66 images make two groups of the nuclear norm, and the last 3 leave one process without any.
DATA = patterns(135, noise=0.3)
OPTIONS = {
    "val": patterns(11, seed=1),
    "eps": 0.1,
    "epochs": 3,
    "batch_size": 66,
    "augment": "crop-flip",
}

# Without NuAT's and GAT's train-mode reference, whose statistics each process's attack then uses.
WITH_BATCH_NORM = ["fast", "fbf", "at-te-bs", "trades-awp", "mlcat-wp", "nuat2-wa"]


class BatchNormOfTwo(torch.nn.BatchNorm2d):
    """What two processes do: each normalises its half, and the statistics are averaged."""

    def forward(self, x):
        if not self.training or len(x) < 4:
            return super().forward(x)
        halves = x.tensor_split([len(x) // 2])
        with torch.no_grad():
            self.num_batches_tracked += 1
            for running, of in (self.running_mean, torch.mean), (self.running_var, torch.var):
                running.lerp_(sum(len(h) * of(h, (0, 2, 3)) for h in halves) / len(x), 0.1)
        return torch.cat(
            [F.batch_norm(h, None, None, self.weight, self.bias, True) for h in halves]
        )


def noise(like):
    """Return noise in [0, 1] that depends only on each image, whichever process has it."""
    places = torch.arange(like[0].numel()).view(like.shape[1:])
    return (1e4 * (977 * like + places).sin()) % 1


class Centres(torch.nn.Module):
    """A user's term with parameters, which start differently in each process, and a table."""

    layers = ("penultimate",)

    def __init__(self):
        super().__init__()
        self.centres = torch.nn.Parameter(torch.full((10, 128), float(os.environ.get("RANK", 0))))
        self.register_buffer("last_loss", torch.ones(len(DATA[1])))

    def forward(self, step):
        offsets = step.features("penultimate", "adversarial") - self.centres[step.labels]
        return 0.01 * (offsets.square().sum(1) * self.last_loss[step.index]).mean()

    def after_update(self, step):
        losses = F.cross_entropy(step.logits("adversarial"), step.labels, reduction="none")
        self.last_loss[step.share.gather(step.index)] = step.share.gather(losses.detach())


def train(model, method, **options):
    latest = []
    run = unshaken.train(
        model.double(),
        DATA,
        method=method.but(selection={"steps": 2}),
        teacher=teacher_for(method),
        **OPTIONS | options,
        callbacks=latest.append,
        progress=False,
    )
    return run.history, run.model.state_dict(), latest and latest[-1].model.state_dict()


def train_all():
    unshaken.Threat.uniform = lambda threat, x, size=1: size * threat.eps * (2 * noise(x) - 1)
    unshaken.Threat.corner = lambda threat, x, size=1: size * threat.eps * (noise(x) - 0.5).sign()
    torch.randn_like = lambda x: noise(x) - 0.5
    results = {}
    for name in UNDER_LINF:
        results[name] = train(tiny_cnn(norm=False), unshaken.method(name, watchdog=None))
    results["extra"] = train(
        tiny_cnn(norm=False), unshaken.method("fbf"), extra=patterns(50, seed=5)
    )
    results["own part"] = train(tiny_cnn(norm=False), unshaken.method("fbf").adding(Centres()))
    for name in WITH_BATCH_NORM:
        model = tiny_cnn()
        if "RANK" not in os.environ:
            model[1] = BatchNormOfTwo(8)
        # The halves are unequal, and few enough for an audit to take every image.
        options = {"batch_size": 33, "epochs": 2}
        if name == "fast":
            method = unshaken.method(name, watchdog={"every": 2, "collapse": 0.4})
            options |= {"epochs": 4, "eps": 0.3}
        else:
            method = unshaken.method(name)
        results[f"{name} with batch norm"] = train(model, method, **options)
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
