"""A model in training, with each pass saying which mode it runs in."""

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from unshaken.runtime.hardware import Runtime, at_least_two


class Network:
    def __init__(self, module: nn.Module, runtime: Runtime) -> None:
        self.module = module
        self.runtime = runtime
        norms = [layer for layer in module.modules() if isinstance(layer, _NormBase)]
        self._frozen = [layer for layer in norms if _is_frozen(layer, module)]
        self.keeps_statistics = any(
            layer.track_running_stats and layer not in self._frozen for layer in norms
        )
        self.set_mode(module.training)

    def evaluating(self, images: Tensor) -> Tensor:
        """Logits from an eval-mode pass."""
        return self._run(at_least_two(images), training=False)[: len(images)]

    def training(self, images: Tensor) -> Tensor:
        """Logits from a train-mode pass, which updates BatchNorm's running statistics."""
        return self._run(images, training=True)

    def set_mode(self, training: bool) -> None:
        self.module.train(training)
        for layer in self._frozen:
            layer.eval()

    def _run(self, images: Tensor, training: bool) -> Tensor:
        if self.module.training != training:
            self.set_mode(training)
        return self.runtime.forward(self.module, images)


def _is_frozen(norm: _NormBase, model: nn.Module) -> bool:
    """Frozen by its mode inside a model that is training, or by weights that take no gradient."""
    weights = list(norm.parameters())
    held = bool(weights) and not any(weight.requires_grad for weight in weights)
    return held or (model.training and not norm.training)
