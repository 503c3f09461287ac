"""The parts that methods are made of. Each is a frozen value that a config file can spell out."""

from unshaken.training.parts.adversaries import Guided, Hybrid, Noisy, Pgd, TwoStep
from unshaken.training.parts.averaging import Averaging
from unshaken.training.parts.guard import Guard
from unshaken.training.parts.optimisers import Adam, Muon, Sgd
from unshaken.training.parts.perturbation import Perturbation
from unshaken.training.parts.schedules import Cyclic, Ramp, Stairs
from unshaken.training.parts.selection import Selection
from unshaken.training.parts.terms import Consistency, CrossEntropy, Custom, Ensembling, Mart
from unshaken.training.parts.watchdog import Watchdog

__all__ = [
    "Adam",
    "Averaging",
    "Consistency",
    "CrossEntropy",
    "Custom",
    "Cyclic",
    "Ensembling",
    "Guard",
    "Guided",
    "Hybrid",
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
