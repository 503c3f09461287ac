"""Write docs/reference.md from the source. A test fails when the page is out of date."""

import ast
import inspect
import textwrap
from dataclasses import fields, is_dataclass
from itertools import pairwise
from pathlib import Path
from typing import Literal, get_args, get_origin

import typer

import unshaken
from unshaken import attacks, cli, parts
from unshaken.config import (
    Config,
    EvaluationOptions,
    ModelOptions,
    StudyOptions,
    SubmissionOptions,
    VerdictOptions,
)
from unshaken.settings import Role, Settings

PAGE = Path(__file__).parent.parent / "docs/reference.md"
INTRODUCTION = """# Reference

This page lists every public name. `python scripts/reference.py` makes it from the source."""
SETTINGS = {
    "Training settings": (Config, "`train`, config files and the rows of studies"),
    "Model options": (ModelOptions, "`evaluate`, `export`, `predict` and `attack_pictures`"),
    "Evaluation options": (EvaluationOptions, "`evaluate` and `masking_curves`"),
    "Verdict options": (VerdictOptions, "`evaluate`"),
    "Study options": (StudyOptions, "`reproduce`"),
    "Submission options": (SubmissionOptions, "`robustbench`"),
}
METHODS = {  # the others serve the package itself
    "Evaluation": ("unmet", "to_dict"),
    "Method": ("but", "adding"),
    "Threat": ("around",),
    "Trainer": ("step", "loss", "model", "history", "state_dict", "load_state_dict"),
}


def table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines) if rows else ""


def attribute_docs(kind):
    """The strings that follow the attributes of a class and of its bases."""
    docs = {}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("unshaken"):
            body = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0].body
            for node, after in pairwise(body):
                if isinstance(node, ast.AnnAssign) and isinstance(after, ast.Expr):
                    docs[node.target.id] = " ".join(after.value.value.split())
    return docs


def default_of(field):
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    return f"`{type(value).__name__}()`" if isinstance(value, Settings) else f"`{value!r}`"


def settings_table(kind):
    docs = attribute_docs(kind) | {name: about.help for name, about in kind.about().items()}
    rows = []
    for name, field in kind.model_fields.items():
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        role = kind.about()[name].role if name in kind.about() else Role.NONE
        words = [
            docs.get(name),
            len(choices) > 1 and name not in kind.about() and f"One of {', '.join(choices)}.",
            Role.NO_FLAG in role and "It is not a flag.",
            Role.NO_KEYWORD in role and "It is not a keyword.",
            kind is Config and Role.RESUMABLE in role and "It may change on resuming.",
        ]
        if name != "kind":
            rows.append([f"`{name}`", default_of(field), " ".join(filter(None, words))])
    return table(["Setting", "Default", "Meaning"], rows)


def default_shown(parameter, function):
    """Plain values stand as they are. What `resume` is not told, it takes from the run."""
    default = parameter.default
    if function is unshaken.resume and default and parameter.name in Config.model_fields:
        return ...
    plain = isinstance(default, str | int | float | tuple | dict | None)
    return default if plain or default is parameter.empty else ...


def signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    bare = [
        each.replace(annotation=each.empty, default=default_shown(each, function))
        for each in parameters
        if each.name != "self"
    ]
    text = str(inspect.Signature(bare)).replace("Ellipsis", "...")
    return "\n".join(textwrap.wrap(name + text, 100, subsequent_indent="    "))


def entry(name, thing):
    yield f"### {name}"
    is_value = isinstance(thing, type) and issubclass(thing, Settings | BaseException | str)
    if not is_value and not is_dataclass(thing):
        yield f"```\n{signature(name, thing)}\n```"
    yield inspect.getdoc(thing)
    if isinstance(thing, type) and issubclass(thing, Settings):
        if "kind" in thing.model_fields:
            yield f"In a config, its `kind` is `{thing.model_fields['kind'].default}`."
        yield settings_table(thing)
    elif is_dataclass(thing):
        docs = attribute_docs(thing)
        yield table(
            ["Field", "Meaning"], [[f"`{f.name}`", docs.get(f.name, "")] for f in fields(thing)]
        )
    for method in METHODS.get(name, ()):
        member = getattr(thing, method)
        title = method if isinstance(member, property) else signature(method, member)
        yield f"`{title}`: {' '.join((inspect.getdoc(member) or '').split())}".rstrip(": ")


def commands():
    settings = {name for kind, _ in SETTINGS.values() for name in kind.model_fields}
    for name, command in typer.main.get_command(cli.app).commands.items():
        yield from (f"### unshaken {name}", command.help)
        own = [each for each in command.params if each.name not in settings]
        yield table(["Argument", "Meaning"], [[f"`{p.opts[0]}`", p.help or ""] for p in own])
        if shared := [f"`{each.opts[0]}`" for each in command.params if each not in own]:
            yield textwrap.fill(f"It also takes {', '.join(shared)}.", 100, break_on_hyphens=False)


def sections():
    yield from (INTRODUCTION, "## Functions and classes")
    for name in sorted({*unshaken.__all__} - {"parts"}, key=lambda name: (name[0].isupper(), name)):
        yield from entry(name, getattr(unshaken, name))
    for title, (kind, users) in SETTINGS.items():
        yield f"## {title}"
        yield f"These are for {users}. Each is also a flag of the command."
        yield settings_table(kind)
    yield "## Parts"
    for name in parts.__all__:
        yield from entry(f"parts.{name}", getattr(parts, name))
    yield "## Attacks"
    for name, attack in attacks.ATTACKS.items():
        yield from entry(f"attacks.{attack.__name__}", attack)
        yield f"Its name in `attack` and `--attack` is `{name}`."
    yield "## Commands"
    yield from commands()


def page():
    return "\n\n".join(filter(None, sections())) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
