"""ResNet-18 on CIFAR-10 at 8/255, on one GPU. Each result goes to the JSON file as it comes.

The default parts are planned for ten minutes on an H100. The others are `recipes`, `nuat` and
`boundary`. `--model`, `--images` and `--epochs` shrink it, to try the script itself on a CPU.
"""

import json
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import peers
import torch
from common import arguments, load, timed

import unshaken
from unshaken import models
from unshaken.runtime import pick_device

EPS, PEER_IMAGES = 8 / 255, 12_800
FAST = {"activation": "silu"}  # as `train` chooses on a GPU, when it is given no model
CONSISTENT = unshaken.method("fast").adding({"kind": "consistency", "distance": "kl", "weight": 2})
RECIPES = {
    "as it is": {},
    "batches of 512": {"batch_size": 512, "lr": 0.02},
    "two steps": {"method": unshaken.method("fast", attack={"steps": 2, "size": 0.75})},
    "consistency": {"method": CONSISTENT},
}


class Bench:
    def __init__(self, args):
        self.args, self.device, self.model = args, pick_device(), None
        self.training = load(args.data, "cifar10", "train", args.images)
        self.test = load(args.data, "cifar10", "test", args.images)
        self.held_out = max(10, args.images // 50)

    def train(self, **options):
        """With a folder, so that the times include saving."""
        options = {"eps": EPS, "val": self.held_out} | options
        with tempfile.TemporaryDirectory() as out:
            return unshaken.train(self.args.model, self.training, out=out, **options)

    def start(self):
        """Ten steps of `fast` in a new process: with an empty compile cache, then a full one."""
        seconds = {}
        for cache in "cold_seconds", "warm_seconds":
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds[cache] = process.submit(_first_steps, self.args).result()
        return seconds

    def fast(self):
        self.model, outcome = self._with_a_warm_cache(**FAST, minutes=self.args.minutes)
        return outcome

    def at(self):
        """Seconds per 1,000 images, after each has warmed up. Only ours validates too."""
        run = self.train(method="at", epochs=2, accelerate="compile")
        first, second = (row["seconds"] for row in run.history)
        ours = 1000 * (second - first) / (len(self.training[1]) - self.held_out)
        rates = {"acceleration": run.acceleration, "ours": ours}
        loops = {"torchattacks": peers.torchattacks_loop, "autocast": peers.autocast_loop}
        for name, loop in loops.items():
            model = models.build(self.args.model, (3, 32, 32), 10).to(self.device)
            images, labels = (each[:PEER_IMAGES].to(self.device) for each in self.training)
            epoch = partial(_finished, loop, model)
            epoch(images[:256], labels[:256])
            rates[name] = 1000 * timed(epoch, images, labels)[1] / len(labels)
            rates[f"speed_against_{name}"] = rates[name] / ours
        return rates

    def reference(self):
        """`standard` beside the AutoAttack package itself, on the model of the part `fast`."""
        from pyautoattack import AutoAttack

        model = (self.model or self.train(epochs=5).model).to(self.device)
        images, labels = (each[: self.args.subset].to(self.device) for each in self.test)
        ours = unshaken.evaluate(model, (images, labels), eps=EPS)
        attack = AutoAttack(model, norm="Linf", eps=EPS, seed=0, device=self.device)
        (examples, _), seconds = timed(
            attack.run_standard_evaluation, images, labels, batch_size=len(labels)
        )
        theirs = (model(examples).argmax(1) == labels).cpu()
        return {
            "images": len(labels),
            "ours": int(ours.robust.sum()),
            "autoattack": int(theirs.sum()),
            "missed": int((ours.robust & ~theirs).sum()),
            "times_faster": seconds / ours.seconds,
        }

    def recipes(self):
        """Changes to `fast` that may suit a card, each for a third of the time."""
        trial = partial(self._with_a_warm_cache, **FAST, minutes=self.args.minutes / 3)
        return {name: trial(**changes)[1] for name, changes in RECIPES.items()}

    def nuat(self):
        return self._with_a_warm_cache(method="nuat-wa", epochs=self.args.epochs or None)[1]

    def boundary(self):
        trial = partial(self._with_a_warm_cache, epochs=self.args.epochs or 20)
        return {name: trial(method=name)[1] for name in ("at-te", "at-te-bs")}

    def briefly(self, **options):
        limit = 10 * options.get("batch_size", 128)
        self.train(**options | {"epochs": 1, "minutes": None}, limit=limit, accelerate="compile")

    def _with_a_warm_cache(self, **options):
        self.briefly(**options)
        torch.compiler.reset()  # only the cache on disk may help
        run, seconds = timed(self.train, **options, accelerate="compile")
        verdict = unshaken.evaluate(run.model, self.test, eps=EPS)
        return run.model, {
            "acceleration": run.acceleration,
            "training_seconds": seconds,
            "epochs": len(run.history),
            "clean_accuracy": verdict.clean_accuracy,
            "robust_accuracy": verdict.robust_accuracy,
            "test_images": verdict.count,
            "verdict_seconds": verdict.seconds,
        }


def _first_steps(args):
    torch.set_num_threads(args.threads)
    return timed(Bench(args).briefly, **FAST)[1]


def _finished(loop, model, images, labels):
    return next(loop(model, images, labels, EPS, epochs=1).parameters()).sum().item()


def main():
    args = arguments(
        __doc__,
        **{"parts": ["start", "fast", "at", "reference"], "model": "resnet18", "images": 50_000},
        **{"minutes": 3.0, "epochs": 0, "subset": 500, "json": Path("runs/gpu.json")},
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
