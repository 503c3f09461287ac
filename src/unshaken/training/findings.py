"""What a user should know about how training went."""

from unshaken.training.plan import Plan
from unshaken.training.validation import Best

COLLAPSE = 0.5  # of the best robust accuracy; ordinary overfitting loses far less
COLLAPSE_FLOOR = 0.15  # a smaller fall may be noise on a few validation images


def training_findings(
    plan: Plan, history: list[dict[str, float]], best: Best, stopped_early: bool
) -> list[str]:
    findings = []
    if plan.config.select_on == "test":
        findings.append(
            "Selected on test data: the test images chose this checkpoint, so figures measured on "
            "them are optimistic."
        )
    if best.one_class:
        findings.append(
            "Training failed: after every epoch, the model predicted nearly one class. "
            "Lower eps or the learning rate, or train for longer."
        )
    if stopped_early:
        findings.append(
            f"Stopped early: a training batch lost its robustness after epoch {len(history)}."
        )
    if plan.method.attack and (epoch := _collapse(history, best)):
        findings.append(
            f"Collapsed: robust accuracy on the validation images fell by more than half in epoch "
            f"{epoch}. The best weights, from epoch {best.epoch}, are delivered."
        )
    return findings


def _collapse(history: list[dict[str, float]], best: Best) -> int | None:
    peak = history[best.epoch - 1]["val_robust_accuracy"]
    for row in history[best.epoch :]:
        if peak - row["val_robust_accuracy"] > max(COLLAPSE * peak, COLLAPSE_FLOOR):
            return int(row["epoch"])
    return None
