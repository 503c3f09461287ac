"""Suites: lists of stages, each of which attacks the images that have survived so far."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from unshaken import attacks
from unshaken.attacks import Attack, AttackFunction
from unshaken.attacks.gradient import Model
from unshaken.errors import InputError, require, unknown
from unshaken.evaluation import search
from unshaken.evaluation.verifier import Verifier
from unshaken.progress import Tick
from unshaken.threats import Threat

SuiteEntry = str | AttackFunction

SUITES = {
    "standard": "our targeted search, widened until it finds nothing more; the default",
    "quick": "the first round of that search only; a loose upper bound",
    "autoattack": "the reference package under our checks; needs the autoattack extra",
}


@dataclass(frozen=True)
class Stage:
    """One entry of a suite, ready to run: a single attack, or a whole search."""

    name: str
    run: Callable[[Verifier, Tick], None]
    thorough: bool = False
    """Whether it is strong enough for its robust accuracy to be reported without a warning."""


def entries(suite: SuiteEntry | Sequence[SuiteEntry]) -> list[SuiteEntry]:
    """Check each entry of a suite, and turn the names of attacks into attack objects."""
    listed: list[Any] = list(suite) if isinstance(suite, list | tuple) else [suite]
    if not listed:
        raise InputError("The suite is empty. Name a suite or an attack.")
    return [_checked(entry) for entry in listed]


def _checked(entry: SuiteEntry) -> SuiteEntry:
    if isinstance(entry, type):
        raise InputError(f"The suite holds the class {entry.__name__}. Add (), to make one.")
    if entry == "autoattack":
        require("pyautoattack", "autoattack")
    if callable(entry) or entry in [*SUITES]:
        return entry
    if entry not in [*attacks.ATTACKS]:
        raise unknown("suite or attack", entry, [*SUITES, *attacks.ATTACKS])
    return attacks.named(entry)


def stage(entry: SuiteEntry) -> Stage:
    match entry:
        case "standard":
            return Stage("standard", search.standard, thorough=True)
        case "quick":
            return Stage("quick", search.quick)
        case "autoattack":
            return _attack_stage("autoattack", _reference_package, thorough=True)
    assert callable(entry)
    return _attack_stage(_describe(entry), entry)


def _attack_stage(name: str, attack: AttackFunction, thorough: bool = False) -> Stage:
    def run(verifier: Verifier, tick: Tick) -> None:
        with verifier.stage(name):
            verifier.attack(attack, tick)

    return Stage(name, run, thorough)


def _describe(attack: AttackFunction) -> str:
    names = {kind: name for name, kind in attacks.ATTACKS.items()}
    if not isinstance(attack, Attack) or type(attack) not in names:
        return getattr(attack, "__name__", type(attack).__name__)
    changed = ", ".join(f"{k}={v}" for k, v in attack.model_dump(exclude_defaults=True).items())
    return names[type(attack)] + (f"({changed})" if changed else "")


def _reference_package(model: Model, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
    from pyautoattack import AutoAttack

    reference = AutoAttack(
        model,
        norm=threat.norm.capitalize(),
        eps=threat.eps,
        seed=int(torch.randint(2**31, ())),
        device=images.device,
    )
    with torch.no_grad():
        classes = model(images[:1]).shape[1]
    # Its standard version assumes ten classes or more, and its targeted loss four.
    reference.apgd_targeted.n_target_classes = reference.fab.n_target_classes = min(9, classes - 1)
    if classes < 4:
        reference.attacks_to_run.remove("apgd-t")
    return reference.run_standard_evaluation(images.contiguous(), labels, batch_size=len(images))[0]
