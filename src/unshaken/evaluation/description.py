"""Describe what was evaluated, fully enough for someone else to repeat it."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from unshaken import attacks, models
from unshaken.config import FROM_PYTHON, EvaluationOptions, VerdictOptions
from unshaken.evaluation.request import Request
from unshaken.evaluation.suites import SuiteEntry
from unshaken.models.files import names_file
from unshaken.models.weights import file_and_key
from unshaken.runs.loaded_model import LoadedModel
from unshaken.user_code.sources import file_digest


def describe_model(loaded: LoadedModel) -> dict[str, Any]:
    name, options = loaded.spec.name, loaded.options
    file = file_and_key(options.weights)[0] if options.weights else None
    if run := loaded.run:
        file = file or run.weights(options.which, options.live)
    elif name and names_file(name):
        file = file or Path(name).expanduser()
    weights = {"file": str(file), "sha256": file_digest(file)} if file and file.is_file() else None
    return {"name": loaded.name, "weights": weights, **loaded.spec.scaling.model_dump(mode="json")}


def describe_data(request: Request) -> dict[str, Any]:
    images, source = request.images, request.source
    resize = source.resize
    return {
        "name": source.name,
        "class_names": images.class_names,
        "shape": images.shape,
        "framing": resize and str(resize),
        "preprocessing": resize and resize.model_dump(mode="json"),
        "files": images.paths,
        **request.sample,
    }


def arguments(
    loaded: LoadedModel,
    data: Any,
    request: Request,
    entries: Sequence[SuiteEntry],
    options: EvaluationOptions,
    asked: VerdictOptions,
) -> dict[str, Any]:
    """Return the arguments that differ from their defaults, with paths that hold anywhere."""
    given = loaded.options.model_dump(mode="json", exclude_defaults=True, exclude={"network"})
    if (network := loaded.options.network) is not None:
        given["network"] = _name(network) or _own_network(loaded)
    if weights := given.get("weights"):
        given["weights"] = str(Path(weights).expanduser().absolute())
    name = str(run.path.resolve()) if (run := loaded.run) else _name(loaded.model)
    first = request.threats[0]
    threats: dict[str, Any] = {"eps": [each.eps for each in request.threats], "norm": first.norm}
    if request.union:
        threats = {"threats": [f"{each.norm}:{each.eps!r}" for each in (first, *request.union)]}
    return {
        "model": name,
        **given,
        **({} if data is None else {"data": request.source.name}),
        **threats,
        "suite": [*map(_entry, entries)],
        **options.model_dump(mode="json", exclude_defaults=True, exclude={"device"}),
        **asked.model_dump(mode="json", exclude_defaults=True, exclude={"threats"}),
    }


def _name(model: object) -> str | None:
    return None if callable(model) else models.portable_name(str(model))


def _own_network(loaded: LoadedModel) -> str | None:
    """The `train` command passes the network that it has just trained."""
    name = loaded.run.config().model if loaded.run else FROM_PYTHON
    return None if name == FROM_PYTHON else name


def _entry(entry: SuiteEntry) -> str | None:
    """Write an attack as `--attack` reads it."""
    names = {kind: name for name, kind in attacks.ATTACKS.items()}
    if not isinstance(entry, attacks.Attack) or type(entry) not in names:
        return entry if isinstance(entry, str) else None
    changed = entry.model_dump(mode="json", exclude_defaults=True)
    if isinstance(entry, attacks.Transfer):
        if not (source := _name(entry.source)):
            return None
        changed["source"] = source
    settings = ",".join(f"{key}={json.dumps(value)}" for key, value in changed.items())
    return f"{names[type(entry)]}:{settings}".removesuffix(":")
