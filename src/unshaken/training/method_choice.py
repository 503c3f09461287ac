"""From a config's `method` and `parts` to a `Method`, and back."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from unshaken.config import Config, ResolvedConfig
from unshaken.methods import custom_digest, presets
from unshaken.methods.method import Method
from unshaken.runtime.isolation import isolated, seed_for
from unshaken.settings import Role
from unshaken.user_code import Sources, import_object, names_code


def method_of(config: Config) -> Method:
    return with_changes(starting_method(config, None), config, is_given=False)


def starting_method(config: Config, given: Method | None) -> Method:
    """The method before the config's changes. The run gets its own copy of any part with state."""
    if given is None and names_code(config.method):
        with isolated(seed_for(config.seed, "method"), torch.device("cpu")):
            given = import_object(config.method, Method)
        if given.name in (*presets.PRESETS, "custom"):
            given = given.but(name=short_name(config.method))
    if given is not None:
        return copy.deepcopy(given)
    if config.method not in presets.PRESETS and {"attack", "loss", "schedule"} <= {*config.parts}:
        return presets.method("at").but(name=config.method)  # the parts spell a whole method out
    return presets.method(config.method)


def with_changes(method: Method, config: Config, is_given: bool) -> Method:
    """Apply the config's `parts` and overrides.

    A method that was passed as an object ignores the saved parts that affect training, so that
    resuming with another method shows as a difference.
    """
    kept = Method.about(Role.NO_EFFECT) if is_given else config.parts
    changes = {key: value for key, value in config.parts.items() if key in kept}
    for key, value in changes.items():
        functions = defaultdict(list)
        for name, function in method.user_code(key):
            functions[name].append(function)
        changes[key] = _with_functions(value, functions)
    overrides = {key: getattr(config, key) for key in Config.about(Role.OF_METHOD)}
    return method.but(**changes | {k: v for k, v in overrides.items() if v is not None})


def method_hashes(config: Config, method: Method, is_given: bool) -> dict[str, str]:
    """What tells a user's method from another of the same name."""
    named = names_code(config.method) and not is_given
    hashes = {"method": Sources(config.method).code_digest()} if named else {}
    if parts := [function for _, function in method.user_code() if function is not None]:
        hashes["parts' code"] = custom_digest.code_digest(parts)
        hashes["parts' arguments"] = custom_digest.arguments_digest(parts)
    return hashes


def saved_parts(method: Method) -> dict[str, Any]:
    return method.model_dump(mode="json", exclude={"name", *Config.about(Role.OF_METHOD)})


def saved_method(config: ResolvedConfig) -> Method:
    """What a saved config spells out. It has the names of a user's parts, but not their code."""
    return Method(**config.parts, lr=config.lr, epochs=1, batch_size=config.batch_size)


def short_name(name: str) -> str:
    """Of idea.py:smooth it is smooth, and of idea.py:method it is idea."""
    place, _, function = name.rpartition(":")
    module = Path(place.removesuffix(".py")).name
    return module if function in ("method", "build") and module else Path(function).name


def display_name(method: Method) -> str:
    """A preset with parts of the user's own is no longer that preset."""
    added = dict(method.user_code()) if method.name in presets.PRESETS else {}
    return "+".join([method.name, *added])


def _with_functions(spelt: Any, functions: Mapping[str, list[Any]]) -> Any:
    """A config names a user's parts. Their code comes from the method that it starts from."""
    if isinstance(spelt, list):
        return [_with_functions(each, functions) for each in spelt]
    if not isinstance(spelt, dict):
        return spelt
    waiting = functions.get(str(spelt.get("name"))) if spelt.get("kind") == "custom" else None
    code = {"function": waiting.pop(0)} if waiting else {}
    return {key: _with_functions(each, functions) for key, each in spelt.items()} | code
