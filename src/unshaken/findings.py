"""What a user should know about a figure. People read the sentence, and programs the code."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self


class Kind(NamedTuple):
    title: str
    voids: bool = False
    """The figure may be far too high, or means nothing, so it meets no requirement."""


KINDS = {
    # The model
    "several-weights": Kind("Several sets of weights"),
    "stored-standardisation": Kind("Stored standardisation"),
    "unused-weights": Kind("Unused weights"),
    "several-outputs": Kind("Several outputs"),
    "training-mode": Kind("Training mode"),
    "gradients-off": Kind("Gradients switched off"),
    "softmax-output": Kind("Output of a softmax"),
    "log-softmax-output": Kind("Output of a log-softmax"),
    "sigmoid-output": Kind("Output of a sigmoid"),
    "scaled-logits": Kind("Scaled logits"),
    "rounding": Kind("Rounding"),
    "quantised": Kind("Quantised model"),
    "masked-gradient": Kind("Masked gradient"),
    "misleading-gradients": Kind("Misleading gradients"),
    "sign-of-masking": Kind("Sign of masking"),
    "random-model": Kind("Random model"),
    "nan-output": Kind("NaN output"),
    "no-gradient": Kind("No usable gradient", voids=True),
    "unmoved-output": Kind("Unmoved output", voids=True),
    "batch-dependence": Kind("Batch dependence", voids=True),
    "constant-predictions": Kind("Constant predictions", voids=True),
    "at-chance": Kind("At chance", voids=True),
    # The images
    "not-a-test-set": Kind("Not a test set", voids=True),
    "selected-on-test": Kind("Selected on test data", voids=True),
    "skewed-sample": Kind("Skewed sample", voids=True),
    "untested-classes": Kind("Untested classes"),
    # The attacks
    "loose-bound": Kind("Loose upper bound", voids=True),
    "targeted": Kind("Targeted attack"),
    "invalid-examples": Kind("Invalid examples"),
    "rounded-examples": Kind("Rounded examples"),
    # The run
    "training-failed": Kind("Training failed", voids=True),
    "collapsed": Kind("Collapsed"),
    "stopped-early": Kind("Stopped early"),
    "unfinished": Kind("Unfinished run"),
}


class Finding(str):
    """A sentence that starts with its title, and has a `code` that never changes."""

    code: str

    def __new__(cls, text: str, code: str) -> Self:
        finding = super().__new__(cls, text)
        finding.code = code
        return finding

    def __getnewargs__(self) -> tuple[str, str]:  # type: ignore[override]
        return str(self), self.code

    @property
    def kind(self) -> Kind:
        return KINDS[self.code]


def finding(code: str, detail: str) -> Finding:
    return Finding(f"{KINDS[code].title}: {detail}", code)


def to_stored(found: Iterable[Finding]) -> dict[str, list[str]]:
    """The two keys under which every file of ours holds findings."""
    found = list(found)
    return {"findings": [*map(str, found)], "finding_codes": [each.code for each in found]}


def from_stored(stored: Mapping[str, Any]) -> list[Finding]:
    return list(map(Finding, stored["findings"], stored["finding_codes"]))
