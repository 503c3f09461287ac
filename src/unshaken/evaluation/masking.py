"""Loss and accuracy as functions of the budget, as a test for gradient masking."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from unshaken import losses
from unshaken.attacks import Fgsm, Pgd
from unshaken.config import EvaluationOptions, ModelOptions
from unshaken.evaluation.api import Budget
from unshaken.evaluation.request import open_request
from unshaken.evaluation.verifier import Verifier
from unshaken.findings import Finding, finding
from unshaken.runs.loaded_model import AnyModel, LoadedModel
from unshaken.settings import with_keywords
from unshaken.threats import Threat

POINTS = 9
LARGE_BUDGET = 0.5  # per pixel: enough to turn any image plain grey


@dataclass(frozen=True)
class MaskingCurves:
    """The result of `masking_curves`. Its findings say if a curve has the wrong shape."""

    fgsm_loss: list[tuple[float, float]]
    """(eps, mean cross-entropy under FGSM), up to twice the budget. It should rise steadily."""
    pgd_accuracy: list[tuple[float, float]]
    """(eps, accuracy under PGD), up to a budget that erases the image. It should reach zero."""
    findings: list[Finding]
    count: int
    """The number of images."""

    def __str__(self) -> str:
        rows = zip(self.fgsm_loss, self.pgd_accuracy, strict=False)
        lines = [f"{a:8.4f} {loss:10.3f} {b:12.4f} {share:13.1%}" for (a, loss), (b, share) in rows]
        header = f"{'eps':>8} {'FGSM loss':>10} {'eps':>12} {'PGD accuracy':>13}"
        return "\n".join([header, *lines, *(f"! {finding}" for finding in self.findings)])


@with_keywords(EvaluationOptions, ModelOptions)
def masking_curves(
    model: AnyModel,
    data: Any = None,
    *,
    eps: Budget | None = None,
    norm: str | None = None,
    steps: int = 7,
    limit: int | None = 1000,
    **settings: Any,
) -> MaskingCurves:
    """Test for gradient masking: measure FGSM loss and PGD accuracy over a range of budgets."""
    loaded, given = LoadedModel.of(model, settings), EvaluationOptions.take(settings)
    options = EvaluationOptions(**given, limit=None if "first" in given else limit)
    Pgd(steps=steps)  # refuses a bad count before any work
    with open_request(loaded, data, eps, norm, options) as (request, target_model):
        nominal, count = request.threats[0], len(request.images)
        diameter = nominal.geometry.diameter(math.prod(request.images.shape))
        shares = [point / (POINTS - 1) for point in range(POINTS)]
        loss = dict.fromkeys((2 * nominal.eps * share for share in shares), 0.0)
        accuracy = dict.fromkeys((LARGE_BUDGET * diameter * share for share in shares), 0)
        for first in range(0, count, target_model.batch_size):
            images, classes = request.batch(slice(first, first + target_model.batch_size))
            for size in loss:
                points = Fgsm()(target_model, images, classes, Threat(size, nominal.norm))
                loss[size] += float(
                    losses.cross_entropy(target_model.classify(points)[1], classes).sum()
                )
            for size in accuracy:
                verifier = Verifier(target_model, Threat(size, nominal.norm), images, classes)
                with verifier.stage("pgd"):
                    verifier.attack(Pgd(steps=steps, step_size=2.5 * size / steps))
                accuracy[size] += int(verifier.surviving.sum())
        findings = [*target_model.findings, *request.findings]
    if any(after < before for before, after in pairwise(loss.values())):
        findings.append(
            finding("sign-of-masking", "the loss under FGSM does not rise with the budget.")
        )
    if [*accuracy.values()][-1] > 0.01 * count:
        findings.append(
            finding("sign-of-masking", "some images survive PGD at a budget that erases them.")
        )
    curves = ([(size, total / count) for size, total in sums.items()] for sums in (loss, accuracy))
    return MaskingCurves(next(curves), next(curves), findings, count)
