"""What a user should know about how training went."""

from unshaken.training.method import Method
from unshaken.training.plan import Plan
from unshaken.training.validation import Best

NOISE = 0.15  # a smaller fall may be chance, on a few validation images


def training_findings(
    plan: Plan, history: list[dict[str, float]], best: Best, stopped_early: bool
) -> list[str]:
    findings = []
    if plan.config.select_on == "test":
        findings.append(
            "Selected on test data: the test images chose this checkpoint, so figures measured on "
            "them are optimistic."
        )
    if history and best.one_class:
        findings.append(
            "Training failed: after every epoch, the model predicted nearly one class. "
            "Lower eps or the learning rate, or train for longer."
        )
    if stopped_early:
        findings.append(
            f"Stopped early: a training batch lost its robustness after epoch {len(history)}."
        )
    if history and plan.method.attack and (epoch := _collapse(history, best, plan.method)):
        findings.append(
            f"Collapsed: in epoch {epoch}, the model lost its robustness on the validation images. "
            f"The best weights, from epoch {best.epoch}, are delivered. The fast method guards "
            "against this."
        )
    return findings


def _collapse(history: list[dict[str, float]], best: Best, method: Method) -> int | None:
    """The first epoch from the best on that fell far below it, or far below its own attack."""
    peak = history[best.epoch - 1]["val_robust_accuracy"]
    can_be_fooled = getattr(method.attack, "steps", 1) < 10  # with more, such a gap is overfitting
    for row in history[best.epoch - 1 :]:
        apparent = min(row["train_accuracy"], row["val_clean_accuracy"]) if can_be_fooled else 0
        for expected, share in (peak, 1 / 2), (apparent, 1 / 4):  # overfitting loses far less
            if row["val_robust_accuracy"] < min(share * expected, expected - NOISE):
                return int(row["epoch"])
    return None
