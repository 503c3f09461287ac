"""ResNet-18 on CIFAR-10 at 8/255, on one GPU. Each result goes to the JSON file as it comes.

The default parts are planned for ten minutes on an H100. The others are `recipes`, `nuat` and
`boundary`.
What could not be folded, compiled or recorded is said on stderr.
`--model` and `--images` shrink it, to try the script itself on a CPU.
"""

import json
import os
import tempfile
from functools import partial
from pathlib import Path

import peers
import torch
from common import arguments, load, timed

import unshaken
from unshaken import models
from unshaken.runtime import pick_device

EPS, PEER_IMAGES, REFERENCE_IMAGES = 8 / 255, 12_800, 200
LARGE = {"batch_size": 512, "activation": "silu", "augment": "crop-flip"}
CONSISTENT = [
    {"kind": "cross-entropy", "view": "clean"},
    {"kind": "consistency", "distance": "kl", "weight": 6},
]
RECIPES = {
    "as it is": {},
    "large batches and SiLU": LARGE,
    "and averaging": LARGE | {"method": unshaken.method("fast", averaging={})},
    "and consistency": LARGE | {"method": unshaken.method("fast", averaging={}, loss=CONSISTENT)},
}


class Bench:
    def __init__(self, args):
        self.args, self.device, self.model = args, pick_device(), None
        self.training = load(args.data, "cifar10", "train", args.images)
        self.test = load(args.data, "cifar10", "test", args.images)
        self.train = partial(unshaken.train, args.model, self.training, eps=EPS)

    def verdict(self, model):
        result = unshaken.evaluate(model, self.test, eps=EPS)
        keys = "clean_accuracy", "robust_accuracy", "seconds", "passes", "count"
        return {key: getattr(result, key) for key in keys}

    def start(self):
        """The same short job twice in this process: with an empty cache, then a full one."""
        job = partial(self.train, epochs=1, limit=1280, val=100, accelerate="compile")
        cold = timed(job)[1]
        torch.compiler.reset()
        return {"cold_seconds": cold, "warm_seconds": timed(job)[1]}

    def fast(self):
        run, seconds = timed(self.train, minutes=self.args.minutes, accelerate="compile")
        self.model = run.model
        return {"training_seconds": seconds, "epochs": len(run.history), **self.verdict(run.model)}

    def at(self):
        """Seconds per 1,000 images, after each has warmed up. Only ours validates too."""
        first, second = self.train(method="at", epochs=2, accelerate="compile").history
        ours = 1000 * (second["seconds"] - first["seconds"]) / len(self.training[1])
        rates = {"ours": ours}
        for name, loop in {
            "torchattacks": peers.torchattacks_loop,
            "autocast": peers.autocast_loop,
        }.items():
            model = models.build(self.args.model, (3, 32, 32), 10).to(self.device)
            images, labels = (each[:PEER_IMAGES].to(self.device) for each in self.training)
            epoch = partial(self._finished, loop, model)
            epoch(images[:256], labels[:256])
            rates[name] = 1000 * timed(epoch, images, labels)[1] / len(labels)
            rates[f"speed_against_{name}"] = rates[name] / ours
        return rates

    def reference(self):
        """`standard` beside the AutoAttack package itself, on the model of the part `fast`."""
        from pyautoattack import AutoAttack

        model = (self.model or self.train(epochs=5).model).to(self.device)
        images, labels = (each[:REFERENCE_IMAGES].to(self.device) for each in self.test)
        ours = unshaken.evaluate(model, (images, labels), eps=EPS)
        attack = AutoAttack(model, norm="Linf", eps=EPS, seed=0, device=self.device)
        (examples, _), seconds = timed(
            attack.run_standard_evaluation, images, labels, batch_size=len(labels)
        )
        theirs = (model(examples).argmax(1) == labels).cpu()
        return {
            "ours": int(ours.robust.sum()),
            "autoattack": int(theirs.sum()),
            "missed": int((ours.robust & ~theirs).sum()),
            "times_faster": seconds / ours.seconds,
        }

    def recipes(self):
        """Changes to `fast` that may suit a card, each for a third of the time."""
        options = {"minutes": self.args.minutes / 3, "accelerate": "compile"}
        runs = ((name, self.train(**options, **changes)) for name, changes in RECIPES.items())
        return {name: self.verdict(run.model) for name, run in runs}

    def nuat(self):
        run, seconds = timed(self.train, method="nuat-wa")
        return {"training_seconds": seconds, **self.verdict(run.model)}

    def boundary(self):
        runs = (self.train(method=name, epochs=self.args.epochs) for name in ("at-te", "at-te-bs"))
        return {run.config.method: self.verdict(run.model) for run in runs}

    def _finished(self, loop, model, images, labels):
        return next(loop(model, images, labels, EPS, epochs=1).parameters()).sum().item()


def main():
    args = arguments(
        __doc__,
        **{"parts": ["start", "fast", "at", "reference"], "model": "resnet18", "images": 50_000},
        **{"minutes": 3.0, "epochs": 20, "json": Path("runs/gpu.json")},
    )
    torch.backends.cudnn.benchmark = True  # as the peers' users would set it
    args.json.parent.mkdir(parents=True, exist_ok=True)
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    results = {"card": card, "torch": torch.__version__, "model": args.model}
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        bench = Bench(args)
        for part in args.parts:
            results[part] = getattr(bench, part)()
            args.json.write_text(json.dumps(results, indent=2) + "\n")
            print(part, results[part], flush=True)


if __name__ == "__main__":
    main()
