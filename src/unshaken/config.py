"""Every setting that users can give, each declared once with its type, default and help.

The functions' keywords, the commands' flags, the keys of configs and studies, and the reference
page all follow from these classes. This module needs no PyTorch, so `--help` stays quick.
"""

from collections.abc import Mapping
from os import fspath
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from unshaken import settings
from unshaken.errors import InputError
from unshaken.parsing import Budget, Deviation, FilePath, ImageSize, Mean, ResizeTarget
from unshaken.settings import About, Count, Positive, Proportion, Role, Settings, Whole

FORMAT = 3  # of run folders
FROM_PYTHON = "<python object>"  # stands in a saved config for what no name can open again

HoldOut = Annotated[Count | Annotated[float, Field(gt=0, lt=1)], Field(union_mode="left_to_right")]
"""A number of images, or a share of them."""
ClassOrder = Literal["number-order", "text-order"]

# Settings that several commands share.
Activation = Annotated[
    str | None,
    About("Of a named network: relu, silu, gelu and others.", Role.OF_MODEL),
]
Weights = Annotated[
    FilePath | None,
    About("A safetensors file or a PyTorch checkpoint. FILE:KEY takes one of several.", Role.PATH),
]
Output = Annotated[
    str | None,
    BeforeValidator(lambda key: None if key is None else str(key)),
    About("The key or position of the logits, if several outputs could be them.", Role.OF_MODEL),
]
InputMean = Annotated[
    Mean | None,
    About("If the network expects standardised images: such as 0.49,0.46,0.41.", Role.OF_MODEL),
]
InputDeviation = Annotated[
    Deviation | None, About("The deviation that goes with the mean.", Role.OF_MODEL)
]
InputSize = Annotated[
    ImageSize | None,
    About("A side, or HEIGHTxWIDTH. By default it is the model's, or the data's.", Role.OF_DATA),
]
ResizedTo = Annotated[
    ResizeTarget | None,
    About("As in production: the shorter side, or HEIGHTxWIDTH to stretch.", Role.OF_DATA),
]
Crop = Annotated[
    ImageSize | None, About("As in production: the centre crop after that.", Role.OF_DATA)
]
Interpolation = Annotated[
    Literal["nearest", "bilinear", "bicubic", "lanczos"] | None,
    About("nearest, bilinear, bicubic or lanczos.", Role.OF_DATA),
]
ResizeLibrary = Annotated[
    Literal["pillow", "torch", "opencv"] | None,
    About("Whose resize to match: pillow, torch or opencv.", Role.OF_DATA),
]
Threats = Annotated[
    tuple[str, ...],
    BeforeValidator(lambda given: _threats(given)),
    About("In place of eps and norm, several threats such as linf:8/255.", Role.OF_DATA),
]
First = Annotated[Count | None, About("Take the first this many images, as RobustBench does.")]
PassSize = Annotated[Count | None, About("Images per pass. Lower it if memory runs out.")]
Seed = Annotated[settings.Seed, About("The seed of all randomness.")]
Device = Annotated[
    str,
    BeforeValidator(str),
    About(
        "cpu, cuda, cuda:1 and so on. auto takes a CUDA GPU if there is one.",
        Role.RESUMABLE | Role.NO_EFFECT,
    ),
]


class Phase(Settings):
    """From `start`, a share of the run, training uses these sizes."""

    start: Proportion
    image_size: ImageSize | None = None
    batch_size: Count | None = None
    shrink: Count | None = None
    """Before a random resized crop, reduce each picture's shorter side to this."""


class Config(Settings):
    """What a user asks of a training run. None leaves the choice to the method, model or data."""

    format: Annotated[
        Literal[1, 2, 3],
        About(
            "The version of a saved config.",
            Role.RESUMABLE | Role.NO_EFFECT | Role.NO_FLAG | Role.NO_KEYWORD,
        ),
    ] = 3
    model: Annotated[
        str | None,
        About(
            "See `unshaken list models`. By default it fits the device, data and run's length.",
            Role.PATH,
        ),
    ] = None
    activation: Activation = None
    weights: Weights = None
    mean: InputMean = None
    std: InputDeviation = None
    output: Output = None
    fine_tune: Annotated[
        bool | None,
        About(
            "Use the defaults for a pretrained model. By default, its weights decide.",
            Role.OF_MODEL,
        ),
    ] = None
    teacher: Annotated[
        str | None,
        About(
            "A robust model to learn from, in any form that model takes.",
            Role.PATH | Role.RESUMABLE,
        ),
    ] = None
    teacher_weights: Annotated[
        FilePath | None,
        About("The weights file of the teacher's network.", Role.PATH | Role.RESUMABLE),
    ] = None
    data: Annotated[
        str,
        About(
            "A name, a folder, a CSV file or an .npz file.",
            Role.OF_DATA | Role.PATH | Role.RESUMABLE | Role.NO_EFFECT,
        ),
    ] = "sample"
    image_size: InputSize = None
    resize: ResizedTo = None
    crop: Crop = None
    interpolation: Interpolation = None
    resize_library: ResizeLibrary = None
    limit: Annotated[
        Annotated[Count, Field(ge=4)] | None,
        About("Train on only this many images, in the classes' proportions.", Role.OF_DATA),
    ] = None
    val: Annotated[
        HoldOut | str | None,
        Field(union_mode="left_to_right"),
        About(
            "Validation data, or a count or share of images to hold out.", Role.OF_DATA | Role.PATH
        ),
    ] = None
    test: Annotated[
        HoldOut | None,
        About(
            "A count or share of images to hold out, if the data has no test split.", Role.OF_DATA
        ),
    ] = None
    extra: Annotated[
        str | None,
        About(
            "More labelled images, such as generated ones. They are only trained on.",
            Role.PATH | Role.RESUMABLE | Role.NO_EFFECT,
        ),
    ] = None
    extra_share: Annotated[
        Annotated[Proportion, Field(gt=0, le=0.99)] | None,
        About("The share of each batch that the extra images fill. By default it is 0.7."),
    ] = None
    augment: Annotated[
        str | None,
        About(
            "none, flip, crop-flip, resized-crop and others. By default it follows from the data."
        ),
    ] = None
    eps: Annotated[
        Budget | None,
        About(
            "The budget on pixels from 0 to 1, such as 8/255. Only named data has a default.",
            Role.OF_DATA,
        ),
    ] = None
    norm: Annotated[str, About("The budget's norm: linf, l2 or l1.", Role.OF_DATA)] = "linf"
    threats: Threats = ()
    method: Annotated[
        str, About("See `unshaken list methods`, or name your own as FILE.py:CALLABLE.", Role.PATH)
    ] = "fast"
    epochs: Annotated[Count | None, About("By default, the method's.", Role.OF_METHOD)] = None
    minutes: Annotated[
        Positive | None, About("Train for this long, in place of a number of epochs.")
    ] = None
    batch_size: Annotated[
        Count | None, About("Over all devices. By default, the method's.", Role.OF_METHOD)
    ] = None
    micro_batch_size: Annotated[
        Annotated[Count, Field(ge=2)] | None,
        About("Hold only this many images at once, to save memory.", Role.RESUMABLE),
    ] = None
    phases: Annotated[
        tuple[Phase, ...] | None,
        About("Image and batch sizes that change during the run.", Role.NO_FLAG),
    ] = None
    lr: Annotated[
        Positive | None, About("The peak learning rate. By default, the method's.", Role.OF_METHOD)
    ] = None
    select_on: Annotated[
        Literal["val", "test"],
        About("Which images choose the best epoch: val, or test to reproduce papers."),
    ] = "val"
    seed: Seed = 0
    device: Device = "auto"
    precision: Annotated[
        str,
        About(
            "float32 or bfloat16. auto takes bfloat16 where the hardware has it.", Role.RESUMABLE
        ),
    ] = "auto"
    accelerate: Annotated[
        Literal["auto", "compile", "never"],
        About("auto, never, or on a GPU compile.", Role.RESUMABLE | Role.NO_EFFECT),
    ] = "auto"
    suite: Annotated[
        str, About("For the command's final evaluation.", Role.NO_EFFECT | Role.NO_KEYWORD)
    ] = "standard"
    certify: Annotated[
        bool | None,
        About(
            "Certify in the command's final evaluation. By default, if the method trains for it.",
            Role.NO_EFFECT | Role.NO_KEYWORD,
        ),
    ] = None
    checkpoint_minutes: Annotated[
        Positive, About("Also save this often within an epoch.", Role.RESUMABLE | Role.NO_EFFECT)
    ] = 5.0
    tensorboard: Annotated[
        bool, About("Write the metrics to RUN/tensorboard.", Role.RESUMABLE | Role.NO_EFFECT)
    ] = False
    parts: Annotated[
        dict[str, Any], About("Changes to the method's parts.", Role.NO_FLAG | Role.NO_KEYWORD)
    ] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if self.epochs and self.minutes:
            raise InputError("epochs and minutes both set the run's length. Give only one.")
        starts = [phase.start for phase in self.phases or ()]
        if starts != sorted(set(starts)):
            raise InputError("Each of the phases must start after the one before it.")
        return self


class ResolvedConfig(Config):
    """What a run really uses, and what its folder holds. `parts` spells the whole method out."""

    model: str
    augment: str
    eps: Budget
    batch_size: Count
    lr: Positive


class ModelOptions(Settings):
    """How to open a trained model."""

    weights: Weights = None
    activation: Activation = None
    mean: InputMean = None
    std: InputDeviation = None
    output: Output = None
    trust: Annotated[bool, About("Open a TorchScript or .pt2 file, which can run code.")] = False
    network: Annotated[
        Any,
        About("For a run of your own network: that network, as FILE.py:CALLABLE.", flag="--model"),
    ] = None
    which: Annotated[str, About("A run's best or last weights.")] = "best"
    live: Annotated[bool, About("A run's weights before averaging.")] = False


class ResizeOptions(Settings):
    """How images are brought to a model's size."""

    image_size: InputSize = None
    resize: ResizedTo = None
    crop: Crop = None
    interpolation: Interpolation = None
    resize_library: ResizeLibrary = None

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(**{name: getattr(settings, name) for name in cls.model_fields})


class InputOptions(ResizeOptions):
    """How images reach a model."""

    device: Device = "auto"


class AttackOptions(InputOptions):
    seed: Seed = 0
    batch_size: PassSize = None


class EvaluationOptions(AttackOptions):
    limit: Annotated[
        Count | None, About("Sample this many images, in the classes' proportions.")
    ] = None
    first: First = None
    labels: Annotated[
        dict[str | int, int | str] | ClassOrder | None,
        About("The model's class for each of the data's: cat=281,dog=beagle, a file, or an order."),
    ] = None

    @model_validator(mode="after")
    def _chooses_once(self) -> Self:
        if self.limit and self.first:
            raise InputError("limit and first both choose the images. Give only one.")
        return self


class VerdictOptions(Settings):
    """What an evaluation finds out, beyond the accuracy under one threat."""

    threats: Threats = ()
    target: Annotated[
        Annotated[Whole, Field(ge=0)] | str | None,
        Field(union_mode="left_to_right"),
        About("Count only attacks that reach this class, given by its number or name."),
    ] = None
    radius: Annotated[bool, About("Also find the smallest changes, and the whole curve.")] = False
    certify: Annotated[bool, About("Also prove images robust, which gives a lower bound.")] = False
    smoothing: Annotated[
        Budget | None,
        About("Under l2, also certify the smoothed classifier with this deviation of noise."),
    ] = None
    corruptions: Annotated[
        bool, About("Also measure accuracy under noise, blur and the like, and the calibration.")
    ] = False


class SubmissionOptions(Settings):
    """What an entry of RobustBench says, beside the figures."""

    name: Annotated[
        str,
        Field(pattern=r"^\w[\w.-]{0,99}$"),
        About("The entry's file name: the first author, the year and the title's first word."),
    ] = "Model"
    title: Annotated[str, About("Of the paper.")] = ""
    authors: Annotated[str, About("Their names, with commas between them.")] = ""
    link: Annotated[str, About("The paper's address.")] = ""
    venue: Annotated[str, About("Where and when the paper appeared.")] = ""
    architecture: Annotated[str | None, About("By default, the network's name.")] = None
    additional_data: Annotated[
        bool | None,
        About("By default, whether the run had extra images, a teacher or pretrained weights."),
    ] = None
    dataset: Annotated[
        Literal["cifar10", "cifar100"] | None,
        About("cifar10 or cifar100, if the data's name does not say."),
    ] = None
    first: First = None
    batch_size: PassSize = None
    device: Device = "auto"


def _threats(given: Any) -> Any:
    """From a list, or from text with commas. A `Threat` stands for its own text."""
    items = given if isinstance(given, list | tuple) else [given]
    texts = (f"{each.norm}:{each.eps!r}" if hasattr(each, "norm") else str(each) for each in items)
    return [part.strip() for text in texts for part in text.split(",")]


def _replacements(data: Any) -> Any:
    """From a mapping, or from flags such as cifar10=FILE.npz. A bare path replaces all data."""
    if isinstance(data, Mapping):
        return {name: fspath(other) for name, other in data.items()}
    pairs = (text.partition("=") if "=" in text else ("*", "", text) for text in _listed(data))
    return {name: other for name, _, other in pairs}


def _listed(names: Any) -> Any:
    return [names] if isinstance(names, str) else names


class StudyOptions(Settings):
    """How a user departs from a study as it is written."""

    scale: Annotated[
        Proportion, Field(gt=0), About("Below 1, shrink the data, the network and the epochs.")
    ] = 1.0
    only: Annotated[
        tuple[str, ...], BeforeValidator(_listed), About("A table, row or column, by name.")
    ] = ()
    data: Annotated[
        dict[str, str],
        BeforeValidator(_replacements),
        About("Use other data, as in cifar10=FILE.npz."),
    ] = Field(default_factory=dict)
    seeds: Annotated[Count | None, About("Use only this many of the study's seeds.")] = None
    limit: Annotated[Count | None, About("Attack only this many test images.")] = None
    suite: Annotated[str, About("In place of standard: autoattack, or quick.")] = "standard"
    maths: Annotated[bool, About("Typeset what names hold between dollar signs.")] = False
    device: Device = "auto"
