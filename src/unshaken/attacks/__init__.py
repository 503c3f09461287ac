"""Attacks: one gradient loop, searches that need no gradient, and the names of both."""

from typing import Any

from unshaken.attacks.base import Attack, AttackFunction
from unshaken.attacks.black_box import Spsa, Square, Transfer
from unshaken.attacks.white_box import Apgd, Fgsm, Gama, GamaFw, IFgsm, Nuclear, Pgd
from unshaken.errors import choose

ATTACKS: dict[str, type[Attack]] = {
    "fgsm": Fgsm,
    "i-fgsm": IFgsm,
    "pgd": Pgd,
    "gama": Gama,
    "gama-fw": GamaFw,
    "apgd": Apgd,
    "nuclear": Nuclear,
    "square": Square,
    "spsa": Spsa,
    "transfer": Transfer,
}

__all__ = ["ATTACKS", "Apgd", "Attack", "AttackFunction", "Fgsm", "Gama", "GamaFw", "IFgsm"]
__all__ += ["Nuclear", "Pgd", "Spsa", "Square", "Transfer", "named"]


def named(name: str, **options: Any) -> Attack:
    return choose("attack", name, ATTACKS)(**options)
