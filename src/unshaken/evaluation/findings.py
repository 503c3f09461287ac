"""The findings that an evaluation can report, with their codes and messages."""

from unshaken.findings import Finding, finding

TRAINING_MODE = finding(
    "training-mode",
    "the model was left in training mode. It was evaluated in eval mode, and has its own "
    "modes back.",
)
NO_GRAD = finding(
    "gradients-off",
    "the call was made under no_grad or inference_mode. Gradients were switched on for the "
    "attacks.",
)
ROUNDING = finding(
    "rounding",
    "the model rounds or quantises values, which masks its gradient. The attacks passed the "
    "gradient straight through the rounding.",
)
QUANTISED = finding(
    "quantised",
    "the model has integer layers, which have no gradient. The attacks took it from the same "
    "layers in floating point. Every example was checked on the model itself.",
)
CONSTANT = finding(
    "constant-predictions",
    "the model predicts nearly one class whatever it sees, so its robust accuracy only reflects "
    "how common that class is.",
)
AT_CHANCE = finding(
    "at-chance",
    "clean accuracy is no better than guessing. If the model is trained, the likely cause is its "
    "preprocessing or the order of the labels.",
)
UNMOVED = finding(
    "unmoved-output",
    "for some images, no attack changed the model's margin. Unless the model is constant, it "
    "hides its logits, and counting those images as robust means little.",
)
BATCH_DEPENDENT = finding(
    "batch-dependence",
    "an image's output depends on the others in its batch, so neither figures nor examples hold "
    "for other batches. Give BatchNorm running statistics.",
)
TARGETED = finding(
    "targeted",
    "an image counts as broken only if it is wrong already, or an attack reaches the target class. "
    "Attacks on other classes do not count, and the target's own images are left out.",
)
NAN_OUTPUT = finding(
    "nan-output", "the model returned NaN for some images, which count as misclassified."
)


def misleading_gradients(missed: int, count: int) -> Finding:
    return finding(
        "misleading-gradients",
        f"plain PGD overstates this model's robust accuracy by at least {100 * missed / count:.1f} "
        f"points. The search broke {missed:,} images that survive PGD on the cross-entropy, on the "
        "margin, and even towards the class that broke them.",
    )


def seen_in_training(count: int, total: int) -> Finding:
    return finding(
        "not-a-test-set",
        f"{count:,} of these {total:,} images also trained the model or chose its checkpoint, so "
        "the figures are optimistic by up to that share.",
    )


def skewed_sample(count: int) -> Finding:
    return finding(
        "skewed-sample",
        f"the first {count:,} images do not have the class proportions of the whole data, so the "
        "figures do not hold for it. Use limit, which samples in proportion.",
    )


def untested_classes(missing: int, total: int) -> Finding:
    return finding(
        "untested-classes",
        f"{missing:,} of the data's {total:,} classes have no image among those that were "
        "evaluated, so the figures say nothing about them.",
    )


def squashed_output(function: str) -> Finding:
    values = "log-probabilities" if function == "log_softmax" else "probabilities"
    return finding(
        f"{function.replace('_', '-')}-output",
        f"the model returns {values}, which weaken attacks. The attacks worked on the logits, or "
        "failing that on logarithms.",
    )


def scaled_logits(spread: float) -> Finding:
    return finding(
        "scaled-logits",
        f"they typically span {spread:.2g}, a scale that can defeat cross-entropy attacks. "
        "The attacks worked on rescaled logits.",
    )


def random_model(draws: int) -> Finding:
    return finding(
        "random-model",
        "its output differs from pass to pass. Gradients were averaged over passes, and images "
        f"were classified by the mean logits of up to {draws} passes. Images near the boundary "
        "tend to count as broken.",
    )


def gradient_repaired(fault: str) -> Finding:
    return finding(
        "masked-gradient",
        f"the model's gradient is {fault}. The attacks used a repaired one, which bypasses the "
        "step that breaks it.",
    )


def no_gradient(fault: str) -> Finding:
    return finding(
        "no-gradient",
        f"the model's gradient is {fault}, and could not be repaired. The search estimated it "
        "from the model's outputs, and can stop well above the true figure.",
    )


def weak_suite(name: str) -> Finding:
    return finding(
        "loose-bound",
        f"{name} is not a full evaluation, and can overstate robustness. Report the figure of the "
        "standard suite.",
    )


def out_of_bounds(stage: str) -> Finding:
    return finding(
        "invalid-examples",
        f"{stage} returned images outside the budget or outside [0, 1]. They were projected back "
        "inside before they were classified.",
    )


def spoilt_pictures(count: int) -> Finding:
    return finding(
        "rounded-examples",
        f"{count} of the PNG files no longer fool the model within the budget after rounding to "
        "8 bits. Their names end in -spoilt. The figures do not depend on them.",
    )
