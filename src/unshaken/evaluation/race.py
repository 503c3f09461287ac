"""Targeted margin attacks on the likeliest wrong classes."""

from collections.abc import Callable

from unshaken.attacks import Apgd
from unshaken.evaluation.contest import Contest


def opening(contest: Contest, tick: Callable[[float], None]) -> None:
    with contest.stage("apgd"):
        contest.attack(Apgd(steps=10, targets=1), tick)


def full(contest: Contest, tick: Callable[[float], None]) -> None:
    with contest.stage("apgd"):
        contest.attack(Apgd(steps=10, targets=3), tick)
