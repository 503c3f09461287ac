"""Estimate how long a study will take on this machine."""

from functools import cache

import torch

from unshaken.attacks import Attack
from unshaken.data import Resize
from unshaken.models import ModelSpec
from unshaken.runtime import isolated
from unshaken.studies.study_plan import MeasurementJob, TrainingJob
from unshaken.training.method_choice import method_of
from unshaken.training.sizing import Job, pass_seconds, usual_model
from unshaken.training.splits import EXTRA_SHARE

SURVIVING = 0.6  # of the images, on average over an attack
SUITE_PASSES = {"quick": 20, "standard": 150, "autoattack": 7000}  # per image
SECONDS_OF_OVERHEAD = 0.3


class TimeEstimator:
    """Estimates a job's seconds by counting its passes and timing its network.

    A pass takes one image forward, or backward to the input, or backward to the weights.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._per_pass = device, cache(self._time)

    def training(self, run: TrainingJob) -> float:
        config, extent, method = run.config, run.extent, method_of(run.config)
        if config.minutes:
            return 60 * config.minutes
        val_images = extent.test if config.select_on == "test" else min(1000, extent.training / 10)
        if isinstance(config.val, int | float):
            val_images = config.val * (extent.training if config.val < 1 else 1)
        val_images = min(val_images, method.selection.images or val_images)
        val_images *= 2 if method.averaging else 1
        images = min(extent.training, config.limit or extent.training)
        mixed = images / (1 - (config.extra_share or EXTRA_SHARE)) if config.extra else images
        passes = (
            mixed * (method.passes + len(method.views))
            + val_images * SURVIVING * 2 * method.selection.steps
        )
        return SECONDS_OF_OVERHEAD + method.epochs * passes * self._pass_time(run, config.precision)

    def measuring(self, job: MeasurementJob) -> float:
        measure, passes = job.measure, 1.0
        if measure.masking:
            passes = 9 * (3 + 2 * measure.masking * SURVIVING)
        elif measure.attack:
            attack = measure.suite(measure.source)
            passes = (
                SURVIVING * attack.passes()
                if isinstance(attack, Attack)
                else SUITE_PASSES[measure.attack]
            )
        available = job.run.extent.test
        images = 0 if measure.metric else min(available, measure.limit or available)
        return SECONDS_OF_OVERHEAD + images * passes * self._pass_time(job.run, "float32")

    def _pass_time(self, run: TrainingJob, precision: str) -> float:
        config, (channels, *sides) = run.config, run.extent.shape
        shape = (channels, *(Resize(size=config.image_size).sides if config.image_size else sides))
        job = Job(shape, run.extent.classes, *[config.limit or run.extent.training] * 2)
        model = config.model or usual_model(job, config, method_of(config), self._device)
        return self._per_pass(model, shape, run.extent.classes, precision)

    def _time(self, name: str, shape: tuple[int, ...], classes: int, precision: str) -> float:
        with isolated(0, self._device):
            if resize := ModelSpec(name).preprocessing.resize:
                shape = (resize.channels or 3, *resize.sides)
        return pass_seconds(name, shape, classes, self._device, precision)
