"""The resolved settings, as they are shown before a run starts."""

from unshaken.training.plan import Plan


def summary(plan: Plan) -> str:
    config, info, method, processes = plan.config, plan.info, plan.method, plan.world.size
    weights = sum(parameter.numel() for parameter in plan.model.parameters())
    choosers = "TEST images" if config.select_on == "test" else "validation images"
    length = f"{config.minutes:g} minutes" if config.minutes else f"{config.epochs} epochs"
    lines: dict[str, list[object]] = {
        "model": [
            config.model,
            config.activation != "relu" and config.activation,
            f"{weights:,} parameters",
            config.fine_tune and "fine-tuned",
            config.mean and f"mean {_numbers(config.mean)}",
            config.std and f"std {_numbers(config.std)}",
        ],
        "data": [
            f"{config.data}: {info.sizes['train']:,} training images",
            config.extra
            and f"{info.sizes['extra']:,} extra ones in {config.extra_share:.0%} of each batch",
            f"{info.sizes['val']:,} {choosers}",
            f"{info.classes} classes",
            info.resize,
            f"augment {config.augment}",
        ],
        "threat": [
            *plan.threats,
            config.fine_tune
            and method.overshoot != 1
            and f"trained at {method.overshoot:g} times that",
            method.warmup and f"reached after {method.warmup:.0%} of the run",
        ],
        "method": [
            f"{info.method}: {length}",
            f"batch size {config.batch_size}",
            config.phases and f"{len(config.phases)} phases with their own sizes",
            f"{config.parts['optimiser']['kind']} at lr {config.lr:g}",
            config.teacher and f"taught by {config.teacher}",
            f"seed {config.seed}",
        ],
        "device": [
            config.device,
            config.precision,
            processes > 1 and f"{processes} processes",
            config.micro_batch_size and f"micro-batches of {config.micro_batch_size}",
        ],
    }
    return "\n".join(
        f"{heading:8}{', '.join(str(item) for item in items if item)}"
        for heading, items in lines.items()
    )


def _numbers(values: tuple[float, ...]) -> str:
    return " ".join(f"{value:.4g}" for value in values)
