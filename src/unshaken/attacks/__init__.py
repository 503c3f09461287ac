"""The white-box and black-box attacks, and their lookup by name."""

from typing import Any

import yaml

from unshaken.attacks.base import Attack, AttackFunction
from unshaken.attacks.black_box import Spsa, Square, Transfer
from unshaken.attacks.white_box import Apgd, Fgsm, Gama, GamaFw, IFgsm, Nuclear, Pgd
from unshaken.errors import InputError, choose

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
__all__ += ["Nuclear", "Pgd", "Spsa", "Square", "Transfer", "from_text", "named"]


def named(name: str, **options: Any) -> Attack:
    return choose("attack", name, ATTACKS)(**options)


def from_text(text: str, **more: Any) -> Attack:
    """Build an attack from NAME, or from NAME:KEY=VALUE,KEY=VALUE with its options."""
    name, _, options = text.partition(":")
    try:
        values = yaml.safe_load("{" + options.replace("=", ": ") + "}")
    except yaml.YAMLError:
        raise InputError(f"Cannot read {text!r}. Write it as pgd:steps=50,restarts=2.") from None
    return named(name, **{str(key): value for key, value in values.items()} | more)
