"""What a user should know about how training went."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from unshaken.findings import Finding, finding
from unshaken.methods.method import Method
from unshaken.statistics import clearly_below
from unshaken.training.plan import Plan

if TYPE_CHECKING:
    from unshaken.training.best_epoch import Best

LEAST_FALL = 0.15
MANY_STEPS = 10  # an attack with this many is not fooled, so a gap to validation is overfitting


def training_findings(
    plan: Plan, epochs: int, best: "Best", collapse: int | None, stopped_early: bool
) -> Iterator[Finding]:
    if plan.config.select_on == "test":
        yield finding(
            "selected-on-test",
            "the test images chose this checkpoint, so figures measured on them are optimistic.",
        )
    if epochs and best.one_class:
        yield finding(
            "training-failed",
            "after every epoch, the model predicted nearly one class. Lower eps or the learning "
            "rate, or train for longer.",
        )
    if "test" in plan.splits.rows and plan.splits.test:
        classes = len(plan.training.labels.unique())
        if missing := classes - len(plan.splits.test.labels.unique()):
            yield finding(
                "untested-classes",
                f"{missing:,} of the {classes:,} classes have no image among those that were held "
                "out, so the verdict says nothing about them. Add images, or hold more out.",
            )
    if stopped_early:
        yield finding(
            "stopped-early", f"a training batch lost its robustness after epoch {epochs}."
        )
    if collapse:
        yield finding(
            "collapsed",
            f"in epoch {collapse}, the model's robustness on the validation images was far below "
            f"what training had shown. The best weights, from epoch {best.epoch}, are delivered. "
            + _against_collapse(plan.method),
        )


def shows_collapse(row: Mapping[str, float], best_row: Mapping[str, float], plan: Plan) -> bool:
    """Whether an epoch fell far below the best one, or below its own attack, beyond chance."""
    if plan.method.attack is None:
        return False
    apparent = min(row["train_accuracy"], row["val_clean_accuracy"]) * _can_be_fooled(plan.method)
    found, images = row["val_robust_accuracy"], len(plan.validation)
    return any(
        found < min(share * expected, expected - LEAST_FALL)  # overfitting loses far less
        and clearly_below(found, expected, images)
        for expected, share in ((best_row["val_robust_accuracy"], 1 / 2), (apparent, 1 / 4))
    )


def _can_be_fooled(method: Method) -> bool:
    return method.attack is not None and method.attack.gradient_steps() < MANY_STEPS


def _against_collapse(method: Method) -> str:
    if _can_be_fooled(method) and not method.watchdog:
        return "Give the training attack more steps, or a watchdog as the fast method has."
    return "Lower the learning rate or eps."
