"""How a method's best epoch is chosen."""

from typing import Literal

from unshaken.settings import Count, Proportion, Settings


class Selection(Settings):
    """The attack on the validation images. The epoch that resists it best is delivered."""

    attack: Literal["margin", "pgd", "i-fgsm"] = "margin"
    """"margin" is blurred PGD on the logit margin, which sees through a collapse."""
    steps: Count = 10
    """The attack's gradient steps."""
    images: Count | None = None
    """Attack only this many validation images."""
    by: Literal["robust", "clean"] = "robust"
    leeway: Proportion = 0.0
    """A later epoch wins unless it is further than this below the best one."""
    stop_on_drop: Proportion | None = None
    """FBF's early stop: end when PGD-5 accuracy on one training batch falls by more than this."""
