"""The parts that methods are made of. Each is a frozen value that a config file can spell out."""

from unshaken.methods.parts.attacks import Noisy, Pgd
from unshaken.methods.parts.averaging import Averaging
from unshaken.methods.parts.certified import GaussianNoise, IntervalBounds
from unshaken.methods.parts.ensembling import Ensembling
from unshaken.methods.parts.guard import Guard
from unshaken.methods.parts.guided import Guided, Hybrid, TwoStep
from unshaken.methods.parts.mixing import CutMix
from unshaken.methods.parts.optimisers import Adam, Muon, Sgd
from unshaken.methods.parts.perturbation import Perturbation
from unshaken.methods.parts.schedules import Cosine, Cyclic, Ramp, Stairs
from unshaken.methods.parts.selection import Selection
from unshaken.methods.parts.terms import Consistency, CrossEntropy, Custom, Distillation, Mart
from unshaken.methods.parts.watchdog import Watchdog

__all__ = [
    "Adam",
    "Averaging",
    "Consistency",
    "Cosine",
    "CrossEntropy",
    "Custom",
    "CutMix",
    "Cyclic",
    "Distillation",
    "Ensembling",
    "GaussianNoise",
    "Guard",
    "Guided",
    "Hybrid",
    "IntervalBounds",
    "Mart",
    "Muon",
    "Noisy",
    "Perturbation",
    "Pgd",
    "Ramp",
    "Selection",
    "Sgd",
    "Stairs",
    "TwoStep",
    "Watchdog",
]
