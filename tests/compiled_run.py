"""Train with the real compiler on the CPU, and say how it went. For test_acceleration.py."""

import json
from contextlib import nullcontext

from torch._dynamo.utils import counters
from toys import patterns, tiny_cnn

import unshaken
from unshaken.acceleration import accelerator as acceleration
from unshaken.acceleration.snapshot import gap
from unshaken.runtime import Runtime

acceleration.RECORDERS["cpu"] = lambda: None
Runtime.shortcuts = lambda _: nullcontext()
options = {"method": "fast", "eps": 0.1, "epochs": 1, "batch_size": 16, "val": 8, "progress": False}
runs = [
    unshaken.train(tiny_cnn().double(), patterns(72), **options, accelerate=how)
    for how in ("compile", "never")
]
outcome = {
    "acceleration": runs[0].acceleration,
    "gap": gap(*([weight.detach() for weight in run.model.parameters()] for run in runs)),
    "compiled": counters["inductor"]["fxgraph_cache_miss"],
}
print(json.dumps(outcome))
