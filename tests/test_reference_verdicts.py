"""The standard suite against AutoAttack's recorded verdicts on published models."""

import pytest
from toys import PassCounter

import unshaken

ORDINARY = ["cifar10-resnet", "cifar10-pgd", "cifar10-certified", "cifar10-l2"]
MISLEADING = ["mnist-pgd", "mnist-single-step", "mnist-trades"]


@pytest.mark.parametrize("name", ORDINARY + MISLEADING)
def test_as_strong_as_autoattack_in_far_fewer_passes(name, reference_case):
    case, misleading = reference_case(name), name in MISLEADING
    counter = PassCounter(case.model)
    result = unshaken.evaluate(case.model, (case.images, case.labels), eps=case.eps, norm=case.norm)
    allowance = 2 if misleading else len(case.labels) // 1000
    missed = (result.robust & ~case.robust).nonzero().flatten().tolist()
    assert len(missed) <= allowance  # breaking other images does not make up for these
    assert result.robust.sum() <= case.robust.sum() + allowance
    assert case.passes / counter.total >= (15 if misleading else 100)
    assert [finding.split(":")[0] for finding in result.findings] == misleading * [
        "Misleading gradients"
    ]
