"""A new norm, part or setting needs only its own definition, and the trainer knows no method."""

import ast
import inspect
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Literal

import pytest
import typer
from toys import patterns, tiny_cnn

import unshaken
from unshaken import cli
from unshaken.cli.options import with_flags
from unshaken.config import Config, EvaluationOptions, ModelOptions, StudyOptions
from unshaken.methods import parts
from unshaken.methods.hooks import Hook
from unshaken.methods.parts.terms import Term
from unshaken.methods.presets import PRESETS
from unshaken.settings import About, Role
from unshaken.threats import NORMS, Norm
from unshaken.threats.l2 import L2

SOURCE = Path(unshaken.__file__).parent


def test_a_norm_that_leaves_out_its_arithmetic_cannot_be_defined():
    with pytest.raises(TypeError, match="abstract"):
        type("L3", (Norm,), {"name": "l3", "order": 3})
    assert "l3" not in NORMS


def test_a_new_norm_is_used_by_training_and_the_verdict(victim, monkeypatch):
    monkeypatch.setitem(NORMS, "l4", None)  # so that it is removed again

    class L4(L2):
        name, order = "l4", 4

        def direction(self, gradient):
            steepest = gradient.sign() * gradient.abs() ** (1 / 3)
            return steepest / self.length(steepest).view(-1, 1, 1, 1).clamp_min(1e-30)

        def stretch(self, region, points):
            return region.project(points)

    model, images, labels = victim
    result = unshaken.evaluate(model, (images, labels), eps=0.4, norm="l4", suite="quick")
    lengths = (result.adversarial - images).flatten(1).norm(4, dim=1)
    assert 0 < result.robust_accuracy < result.clean_accuracy
    assert 0.39 < lengths.max() <= 0.4 + 1e-6
    assert (
        unshaken.train(tiny_cnn(), patterns(60), eps=0.1, norm="l4", epochs=1).config.norm == "l4"
    )


class Counting(Term):
    kind: Literal["counting"] = "counting"

    def reads(self, attacked):
        return ()

    def build(self, context):
        return _Count()

    def __call__(self, step):
        return 0.0


class _Count(Hook):
    steps = 0

    def after_step(self, step):
        self.steps += 1

    def after_epoch(self, figures):
        figures["steps"] = self.steps

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def test_a_new_part_with_state_is_written_to_configs_and_resumes():
    def stop(_):
        raise KeyboardInterrupt

    method, data = unshaken.method("fgsm").adding({"kind": "counting"}), patterns(100)
    options = {"eps": 0.1, "epochs": 3, "batch_size": 30, "out": "run", "callbacks": stop}
    with pytest.raises(KeyboardInterrupt):
        unshaken.train("small-cnn", data, method=method, **options)
    assert [row["steps"] for row in unshaken.resume("run", data=data).history] == [3, 6, 9]


def test_a_new_setting_becomes_a_flag():
    class Longer(Config):
        patience: Annotated[int, About("How long to wait.")] = 3

    @with_flags(Longer)
    def command(**flags): ...

    (app := typer.Typer()).command()(command)
    flags = {each.opts[0]: each.help for each in typer.main.get_command(app).params}
    assert flags["--patience"] == "How long to wait. Default: 3."


@pytest.mark.parametrize(
    ("name", "function", "kinds"),
    [
        ("train", "train", [Config]),
        ("eval", "evaluate", [EvaluationOptions, ModelOptions]),
        ("reproduce", "reproduce", [StudyOptions]),
    ],
)
def test_every_setting_is_a_keyword_and_a_flag_unless_it_says_otherwise(name, function, kinds):
    flags = {each.name for each in typer.main.get_command(cli.app).commands[name].params}
    keywords = inspect.signature(getattr(unshaken, function)).parameters
    for kind in kinds:
        assert kind.about().keys() == kind.model_fields.keys()
        for key, about in kind.about().items():
            assert (key in flags) != (Role.NO_FLAG in about.role)
            assert (key in keywords) != (Role.NO_KEYWORD in about.role)


def test_a_mistyped_keyword_gets_the_nearest_one():
    with pytest.raises(unshaken.InputError, match="Did you mean 'epochs'"):
        unshaken.train(epoch=1)


def test_training_names_no_preset_and_no_part():
    names = {*PRESETS, *parts.__all__} - {"clean", "fast", "at", "Selection", "Pgd"}
    for file in [*SOURCE.glob("training/*.py"), *SOURCE.glob("acceleration/*.py")]:
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            assert getattr(node, "id", getattr(node, "value", None)) not in [*names], file
            if isinstance(node, ast.Compare):
                assert "'fast'" not in ast.unparse(node), file


def test_no_code_branches_on_a_norm():
    for file in SOURCE.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.Compare):
                assert not any(repr(name) in ast.unparse(node) for name in NORMS), file


def test_the_help_does_not_wait_for_pytorch():
    script = "import sys, unshaken.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
