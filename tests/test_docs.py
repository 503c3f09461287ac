"""The examples in the manual run, and its tables are complete."""

import json
import re
import runpy
from pathlib import Path

import pytest

import unshaken
from unshaken import attacks, models, studies
from unshaken.data import NAMED_DATA
from unshaken.methods.presets import PRESETS
from unshaken.studies.format import Figure, Grid, Measure

ROOT = Path(__file__).resolve().parent.parent


def examples(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert found
    return found


def test_the_python_examples_of_extending_run():
    scope = {}
    for example in examples("docs/extending.md", "python"):
        exec(example, scope)
    assert scope["result"].robust_accuracy > 0.9


def test_the_mixture_in_a_config_file_trains(command, npz):
    Path("mix.yaml").write_text(*examples("docs/extending.md", "yaml"))
    code, out, _ = command("train --config mix.yaml --data toy.npz --eps 0.02 --epochs 5 --json")
    assert code == 0 and json.loads(out)["robust_accuracy"] > 0.9


def test_the_example_study_runs(command, npz):
    Path("mine.yaml").write_text(examples("docs/studies.md", "yaml")[0], "utf-8")
    line = "reproduce mine.yaml --data toy.npz --scale 0.05 --seeds 1 --suite quick --json"
    code, out, _ = command(line)
    assert code == 0 and len(json.loads(out)["cells"]) == 12


def test_the_reference_is_what_the_source_gives():
    made = runpy.run_path(ROOT / "scripts/reference.py")["page"]()
    assert (ROOT / "docs/reference.md").read_text("utf-8") == made, "run scripts/reference.py"
    assert all(f"### {name}\n" in made for name in {*unshaken.__all__} - {"parts"})


def test_links_lead_somewhere():
    for page in ROOT / "README.md", *(ROOT / "docs").glob("*.md"):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                slugs = [
                    re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
                ]
                assert anchor in slugs, (page.name, file, anchor)


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("methods.md", PRESETS),
        ("evaluation.md", attacks.ATTACKS),
        ("models.md", models.ARCHITECTURES),
        ("data.md", NAMED_DATA),
        ("studies.md", studies.summaries()),
        ("studies.md", {*Measure.model_fields, *Figure.model_fields, *Grid.model_fields}),
    ],
)
def test_every_name_is_documented(page, names):
    text = (ROOT / "docs" / page).read_text()
    assert [name for name in names if f"`{name}`" not in text] == []
