"""What a `Trainer` refuses."""

from torch import Tensor, nn

from unshaken.data.arrays import read_pixels
from unshaken.errors import InputError
from unshaken.methods.method import Method
from unshaken.methods.parts import Custom
from unshaken.methods.parts.perturbation import perturbable


def check_batch(images: Tensor) -> None:
    if not images.is_floating_point() or read_pixels(images).shape != images.shape:
        raise InputError("A Trainer takes floats in [0, 1], as count x channels x height x width.")


def check_setup(model: nn.Module, method: Method, batches: int, images: int) -> None:
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("The model has nothing to train. Call requires_grad_() on some of it.")
    if batches < 1:
        raise InputError(f"batches is the number of steps in an epoch, so it cannot be {batches}.")
    if method.ensembling and images < 1:
        raise InputError(
            f"{method.name!r} keeps a table per image. Pass `images`, the size of the training set."
        )
    if method.perturbation and not perturbable(model):
        raise InputError(
            "Weight perturbation acts on trainable convolutions and linear layers, and the model "
            "has none. Choose a method without it."
        )
    for term in method.loss:
        if isinstance(term, Custom) and term.function is None:
            raise InputError(
                f"The loss term {term.name!r} is Python code, which a config file cannot hold. "
                "Pass the same method again from Python."
            )
