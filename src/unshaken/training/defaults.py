"""What a run chooses where its config leaves the choice open."""

from collections.abc import Sequence
from pathlib import Path

import torch

from unshaken import models
from unshaken.config import Config, ResolvedConfig
from unshaken.data import Images, Source
from unshaken.data.augment import AUGMENTATIONS, FROM_FILES, usual_augmentation
from unshaken.data.invariance import mirroring_is_safe, zooming_is_safe
from unshaken.distributed import World
from unshaken.errors import InputError, choose
from unshaken.methods.method import Method
from unshaken.models.spec import in_catalogue
from unshaken.runs import RunFolder, RunInfo, is_run
from unshaken.runs.folder import run_of
from unshaken.runs.loading import built_in_model
from unshaken.training import sizing
from unshaken.training.fine_tuning import are_few_photos
from unshaken.training.splits import Splits
from unshaken.user_code import portable


def from_names(config: Config, source: Source, from_scratch: bool) -> Config:
    """What follows from the names of the model and the data, before either is read.

    `from_scratch` is false for a run that resumes, or that is given a module.
    """
    name = config.model
    if name and name not in models.ARCHITECTURES and is_run(name):
        run = RunFolder(name)  # it stands for its own network and its best weights
        origin, sides = run.config(), run.info().image_shape[1:]
        config = config.but(
            model=built_in_model(run, origin),
            activation=origin.activation,
            weights=config.weights or str(run.weights("best")),
        )
        if not (config.resize or config.crop):
            size = config.image_size or origin.image_size or (source.own_resize and sides)
            config = config.but(image_size=size)
    if from_scratch and not name and (owner := run_of(config.weights)):
        config = config.but(model=built_in_model(owner, owner.config()))
    if from_scratch and not config.weights and in_catalogue(config.model or ""):
        config = _with_usual_pipeline(config, source)
    return config.but(
        model=config.model and models.portable_name(config.model),
        weights=config.weights and str(Path(config.weights).expanduser().resolve()),
        method=portable(config.method),
        augment=_named_augmentation(config, source),
    )


def with_usual_model(
    config: Config,
    splits: Splits,
    method: Method,
    device: torch.device,
    world: World,
    begun: Sequence[tuple[ResolvedConfig, RunInfo]],
) -> Config:
    own, shape = len(splits.training), splits.everything.shape
    per_epoch = round(own / (1 - splits.settings.get("extra_share", 0)))
    job = sizing.Job(shape, splits.everything.classes, own + len(splits.extra or ()), per_epoch)

    def choose_network() -> str:
        name = sizing.usual_model(job, config, method, device, world.size)
        for saved, info in begun if config.minutes else ():  # a timing may not repeat
            same = saved.minutes == config.minutes and sizing.are_neighbours(saved.model, name)
            if same and info.hashes["data"] == splits.everything.digest():
                return saved.model
        return name

    usual = None if device.type == "cpu" or config.weights else method.gpu_activation
    return config.but(model=world.on_leader(choose_network), activation=config.activation or usual)


def augmentation(source: Source, images: Images, method: Method, fine_tuned: bool) -> str:
    def may_mirror() -> bool:
        return source.usual.get("mirror") or mirroring_is_safe(images)

    if fine_tuned and are_few_photos(images) and zooming_is_safe(images):
        return "zoom-flip" if may_mirror() else "zoom"
    widens = any(part.widens_augmentation for part in method.parts().values())
    return usual_augmentation(images.shape, method.light_augmentation, widens, may_mirror)


def _named_augmentation(config: Config, source: Source) -> str | None:
    if name := config.augment or source.usual.get("augment"):
        choose("augmentation", name, AUGMENTATIONS)
    if name == FROM_FILES and not source.has_files:
        raise InputError(f"{FROM_FILES} cuts from picture files. For arrays, use crop-flip.")
    return name


def _with_usual_pipeline(config: Config, source: Source) -> Config:
    """What a named set prescribes for a network that is trained from scratch."""
    usual = {key: source.usual.get(key) for key in ("mean", "std") if getattr(config, key) is None}
    if config.phases is None and not config.image_size and "phases" in source.usual:
        chosen = {"batch_size": None} if config.batch_size else {}
        usual["phases"] = [phase | chosen for phase in source.usual["phases"]]
    return config.but(**usual)
