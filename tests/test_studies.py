"""`reproduce`: the papers' studies, a user's own, and work that is shared, stopped or failing."""

import csv
import json
import shutil
import statistics
import threading
import time
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from filelock import FileLock
from toys import patterns

import unshaken
from unshaken import InputError, studies
from unshaken.config import StudyOptions
from unshaken.evaluation.masking import masking_curves
from unshaken.methods.clock import Clock
from unshaken.reports import charts
from unshaken.reports.plots import BAND
from unshaken.studies.format import read_study
from unshaken.studies.study_plan import StudyPlan
from unshaken.training.method_choice import method_of

OWN = """
title: Mine
settings: {data: toy.npz, eps: 0.12, epochs: 2, batch_size: 32}
seeds: [0, 1]
grid: {method: [fast, clean]}
columns:
  Clean:
  Robust: {attack: quick}
  Epochs: {metric: epoch}
published: {fast: [99.5 ± 0.1, null, 2]}
figures: [{title: Loss, metrics: [loss]}, {title: Across, columns: [Clean, Robust]}]
"""


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    """One folder for all the papers' studies, which then share their runs."""
    folder = tmp_path_factory.mktemp("studies")
    (x_train, y_train), (x_test, y_test) = (patterns(n, shape=(3, 9, 9), seed=n) for n in (60, 16))
    np.savez(folder / "tiny.npz", x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)
    return folder


@pytest.fixture
def own(npz):
    Path("own.yaml").write_text(OWN, "utf-8")
    return lambda **options: unshaken.reproduce("own.yaml", out="out", progress=False, **options)


def method_in(study, table, row):
    tables = StudyPlan(read_study(study), StudyOptions(only=[table, row], seeds=1)).tables
    config = next(tables[0].measurements()).run.config
    return config, method_of(config)


def at_epoch(schedule, epoch, epochs):
    clock = Clock(epochs, batches=10)
    clock.step = 10 * epoch
    return schedule.at(clock)


@pytest.mark.xdist_group("studies")
@pytest.mark.parametrize("name", studies.summaries())
def test_every_study_runs_at_a_tiny_scale(name, runner):
    options = {"scale": 1e-4, "seeds": 1, "suite": "quick", "data": {"*": runner / "tiny.npz"}}
    outcome = unshaken.reproduce(name, out=runner, **options, progress=False)
    assert outcome.failures == {} and all(cell["mean"] is not None for cell in outcome.cells)
    assert [Path(file).suffix for file in outcome.files] == [".html", ".md", ".tex", ".csv"]
    for file in outcome.files:
        text = Path(file).read_text("utf-8")
        assert "Reduced scale 0.0001" in text and "stands in for" in text
    drawn = any(grid.figures for grid in read_study(name).tables.values()) or "masking" in name
    assert ("image/svg" in Path(outcome.files[0]).read_text("utf-8")) == drawn


def test_the_recipes_are_the_papers_settings():
    config, svhn = method_in("boundary-table1", "SVHN", "AT-TE")
    assert (svhn.lr, svhn.attack.size * config.eps, config.augment) == (0.01, 1 / 255, "none")
    assert (config.select_on, svhn.epochs) == ("test", 200)
    _, wrn = method_in("nuat-wrn", "NuAT2", "NuAT2")
    rates = [wrn.lr * at_epoch(wrn.schedule, epoch, 55) for epoch in (20, 35, 40, 41, 46)]
    assert rates == pytest.approx([0.1, 0.025, 0.025, 0.0025, 0.00025], rel=1e-4)
    assert at_epoch(wrn.loss[1].weight, 11, 55) == pytest.approx(0.8)
    _, hybrid = method_in("nuat-hybrid", "80 epochs", "80 epochs")
    weights = [at_epoch(hybrid.loss[1].weight, epoch, 80) for epoch in (10, 20, 50)]
    assert weights == pytest.approx([0.7, 1.4, 2.45]) and hybrid.attack.bar == (0.9, 1.1)
    _, fbf = method_in("nuat-imagenet", "FBF", "FBF")
    rates = [fbf.lr * at_epoch(fbf.schedule, epoch, 15) for epoch in (0, 1, 6, 12)]
    assert rates == pytest.approx([0, 0.4, 0.04, 0.004], rel=1e-4)
    published = read_study("boundary-table2").tables["SVHN"].published["MLCAT-WP+TE-CS"]
    assert [str(value) for value in published[:3]] == [
        "93.18 ± 0.69",
        "93.57 ± 0.41",
        "56.22 ± 1.17",
    ]


def test_a_dry_run_needs_no_data_and_writes_nothing(command):
    code, out, _ = command("reproduce nuat-mnist --dry-run")
    assert code == 0 and "2 of 2 training runs, and 20 of 20" in out and "Estimated time" in out
    assert list(Path().iterdir()) == []


def test_cells_are_the_runs_own_figures_and_finished_work_is_skipped(own, monkeypatch):
    cells = {(cell["row"], cell["column"]): cell for cell in own().cells}
    runs = sorted(Path("out/runs").glob("*-fast-*"))
    robust = [
        100 * unshaken.evaluate(r, suite="quick", seed=s).robust_accuracy
        for s, r in enumerate(runs)
    ]
    assert cells["fast", "Robust"]["mean"] == pytest.approx(statistics.mean(robust))
    assert cells["fast", "Robust"]["deviation"] == pytest.approx(statistics.stdev(robust))
    assert 0 < cells["fast", "Robust"]["mean"] != cells["clean", "Robust"]["mean"]
    assert (cells["fast", "Clean"]["published"], cells["fast", "Epochs"]["mean"]) == (99.5, 2)
    monkeypatch.delattr(unshaken.Trainer, "step")
    again = own()
    assert "0 of 4 training runs" in again.plan and again.cells == list(cells.values())
    assert "(99.5 ± 0.1)" in again.markdown
    images, labels = patterns(300, seed=3)
    np.savez("toy.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
    assert "4 of 4 training runs" in own(dry_run=True).plan


def test_an_interrupted_study_continues_and_a_failed_cell_spares_the_rest(
    own, command, monkeypatch
):
    real_step, steps = unshaken.Trainer.step, []

    def counted(trainer, *batch):
        steps.append(trainer.clock.step)
        if len(steps) == 12:
            raise KeyboardInterrupt
        return real_step(trainer, *batch)

    monkeypatch.setattr(unshaken.Trainer, "step", counted)
    text = OWN.replace("{fast:", '{"sound, fast":') + "rows: {sound: , wild: {lr: 1.0e+30}}"
    Path("own.yaml").write_text(text, "utf-8")
    with pytest.raises(KeyboardInterrupt):
        own(seeds=1)
    code, out, _ = command("reproduce own.yaml --out out --seeds 1 --json")
    assert steps[12] == 9  # the start of the second epoch
    cells = {(cell["row"], cell["column"]): cell for cell in json.loads(out)["cells"]}
    assert code == 1 and "diverged" in cells["wild, clean", "Clean"]["failure"]
    assert cells["sound, clean", "Clean"]["mean"] > 90
    assert "| failed |" in Path("out/own.md").read_text("utf-8")


def test_work_that_another_machine_holds_is_left_until_last_and_then_taken_over(own):
    first, second = StudyPlan(read_study("own.yaml"), StudyOptions(seeds=1)).trainings
    Path("out/.locks").mkdir(parents=True)
    held, order = threading.Event(), []

    def other_machine():
        with FileLock(Path("out/.locks", first.key)):
            held.set()
            while len(list(Path("out/readings").glob(f"{second.key}*.json"))) < 3:
                time.sleep(0.02)
            order.append(Path("out/runs", first.key).exists())

    threading.Thread(target=other_machine, daemon=True).start()
    held.wait()
    assert all(cell["seeds"] == 1 for cell in own(seeds=1).cells) and order == [False]


def test_names_stay_text_in_every_format(own):
    name = r"=1+1 <b> \input{x} | 100% $a_b$"
    text = OWN.replace("grid: {method: [fast, clean]}", f"rows: {{fast: , '{name}': }}")
    Path("own.yaml").write_text(text, "utf-8")
    page, markdown, latex, table = (Path(file).read_text("utf-8") for file in own(seeds=1).files)
    assert (
        "&lt;b&gt;" in page
        and "<b>" not in page
        and r"\<b\> \\input{x} \| 100% \$a\_b\$" in markdown
    )
    assert (
        r"\textless{}b\textgreater{} \textbackslash{}input\{x\} \textbar{} 100\% \$a\_b\$" in latex
    )
    assert list(csv.DictReader(table.splitlines()))[-1]["row"] == f"'{name}"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[fast, clean]", "[fast, cleen]", "row cleen: .*Did you mean 'clean'"),
        ("attack: quick", "attack: pdg", "Did you mean 'pgd'"),
        ("epochs: 2,", "epoch: 2,", "Did you mean 'epochs'"),
        ("eps: 0.12,", "", "eps must be given"),
        ("data: toy.npz", "like: wrnn", "Did you mean 'wrn'"),
        ("null, 2]", "2]", "for each of the columns"),
        ("[0, 1]", "[0, 0]", "listed twice"),
        ("[0, 1]", str([*range(4000)]), "more than 20,000 cells"),
        ("attack: quick", "attack: quick, options: {steps: 5}", "only to a single attack"),
        ("metric: epoch", "metric: epoch, which: last", "which does not apply"),
        ("metrics: [loss]", "metrics: [los]", "Did you mean 'loss'"),
        ("figures:", "figure:", "Did you mean 'figures'"),
    ],
    ids=lambda text: text[-20:],
)
def test_a_mistake_in_a_study_is_found_before_any_work(old, new, message, own):
    Path("own.yaml").write_text(OWN.replace(old, new), "utf-8")
    with pytest.raises(InputError, match=message):
        own()
    assert not Path("out").exists()


def test_rows_that_differ_in_any_way_get_runs_of_their_own(own):
    changes = ["{}", "{watchdog: null}", "{overshoot: 1}", "{optimiser: {kind: sgd}}"]
    changes += ["{loss: [{kind: mart}]}", "{loss: [{kind: cross-entropy}]}"]
    rows = "".join(f"  {number}: {{parts: {parts}}}\n" for number, parts in enumerate(changes))
    rows += (
        "  small: {micro_batch_size: 8}\n  same: {checkpoint_minutes: 1}\n  wide: {like: wrn-gat}"
    )
    Path("own.yaml").write_text(f"settings: {{data: toy.npz, eps: 0.1, epochs: 2}}\nrows:\n{rows}")
    *others, wide = StudyPlan(read_study("own.yaml"), StudyOptions()).trainings
    assert len(others) == 7 and (wide.config.method, wide.config.epochs) == ("gat", 2)


def test_a_study_never_overwrites_other_files(own):
    Path("out").mkdir()
    Path("out/own.csv").write_text("precious")
    with pytest.raises(InputError, match=r"own\.csv already exists"):
        own()


def test_masking_curves_use_the_first_images_if_asked(npz):
    Path("s.yaml").write_text(
        "settings: {data: toy.npz, eps: 0.1, epochs: 1}\n"
        "columns: {Masking: {masking: 1, limit: 7, balanced: false}}"
    )
    assert not unshaken.reproduce("s.yaml", out="out", progress=False).failures
    (run,), (reading,) = Path("out/runs").iterdir(), Path("out/readings").iterdir()
    found = json.loads(reading.read_text())["curves"]["fgsm_loss"]
    first, sampled = (masking_curves(run, steps=1, **{key: 7}) for key in ("first", "limit"))
    assert np.allclose(found, first.fgsm_loss) and not np.allclose(found, sampled.fgsm_loss)


def test_a_study_with_an_empty_title_is_called_after_its_file():
    Path("mine.yaml").write_text("title:\nsettings: {data: cifar10}")
    assert [*read_study("mine.yaml").tables] == ["mine"]


def test_a_dict_is_the_same_study_as_its_file(own):
    study = yaml.safe_load(OWN) | {"seeds": range(2)}
    study["settings"]["data"] = Path("toy.npz")
    from_file, from_dict = own(), unshaken.reproduce(study, out="out", progress=False)
    assert "0 of 4 training runs" in from_dict.plan and from_dict.cells == from_file.cells
    assert Path(from_dict.files[0]).name == "Mine.html" and study["title"] == "Mine"
    numbered = {"title": "../up", "rows": {0.5: None}, "published": {0.5: [1, 2]}}
    assert (read_study(numbered).name, [*read_study(numbered).tables["../up"].rows]) == (
        "up",
        ["0.5"],
    )


def test_captions_give_the_threat_the_suite_and_the_images(own):
    columns = "  L2: {attack: quick, threats: [l2:0.5], limit: 10}\n  Epochs:"
    text = OWN.replace("  Epochs:", columns).replace("null, 2", "null, null, 2")
    Path("own.yaml").write_text(text + "rows: {'': , wide: {eps: 0.2}}", "utf-8")
    outcome = own(seeds=1)
    latex = Path(outcome.files[2]).read_text("utf-8")
    assert "Clean: without an attack, on 40 test images." in latex
    assert "Robust for fast; clean: under Linf 0.12, suite quick, on 40 test images." in latex
    assert "Robust for wide, fast; wide, clean: under Linf 0.2, suite quick" in latex
    assert "L2: under L2 0.5, suite quick, on 10 test images." in latex
    assert "under Linf 0.12, suite quick, on 40" in Path(outcome.figures[-1]).read_text("utf-8")


def test_figures_have_labels_a_legend_and_a_band_and_come_as_files(own):
    both = "[val_clean_accuracy, val_robust_accuracy]"
    Path("own.yaml").write_text(OWN.replace("[loss]", both), "utf-8")
    figures = own().figures
    kinds = "svg", "pdf", "tex"
    assert figures == [f"out/own-figures/{n}.{k}" for n in ("1-loss", "2-across") for k in kinds]
    words = {each.text for each in ElementTree.parse(figures[0]).iter()}
    assert {"epoch", "accuracy", "fast", "clean", BAND} <= words
    assert {"validation clean accuracy", "validation robust accuracy"} <= words
    assert Path(figures[1]).read_bytes().startswith(b"%PDF")

    Path("own.yaml").write_text(OWN.replace("title: Loss", "title: Other"), "utf-8")
    Path("out/own-figures/mine.svg").write_text("precious")
    kept = {*own().figures, "out/own-figures/mine.svg"}
    assert {*map(str, Path("out/own-figures").iterdir())} == kept
    Path("out/own-figures/1-other.svg").write_text("edited")
    with pytest.raises(InputError, match=r"1-other\.svg already exists"):
        own()


def test_a_band_is_the_deviation_over_seeds():
    histories = [[{"epoch": 1, "loss": a}, {"epoch": 2, "loss": b}] for a, b in [(1, 5), (3, 5)]]
    drawn = charts.line("a", [histories[0], [*histories[1], {"epoch": 3, "loss": 0}]], "loss", 0)
    assert (drawn.x, drawn.y, drawn.deviations) == ([1, 2], [2, 5], [pytest.approx(2**0.5), 0])


@pytest.mark.parametrize(("key", "options"), [("maths: true", {}), ("", {"maths": True})])
def test_maths_survives_into_latex_when_it_is_asked_for(key, options, own):
    rows = r"rows: {fast: , '$\lambda_1=4$ & 5%': , '$\ours$ for $5': }"
    Path("own.yaml").write_text(OWN.replace("grid: {method: [fast, clean]}", f"{rows}\n{key}"))
    outcome = own(seeds=1, **options)
    latex = Path(outcome.files[2]).read_text("utf-8")
    assert r"$\lambda_1=4$ \& 5\% &" in latex and r"$\ours$ for \$5 &" in latex
    assert "λ" in Path(outcome.figures[0]).read_text("utf-8")


@pytest.fixture
def finished(npz):
    for seed in range(2):
        unshaken.train(data=npz, eps=0.05, epochs=2, batch_size=32, seed=seed, out=f"run{seed}")
    return lambda rows, **keys: unshaken.reproduce(
        {"rows": rows, "columns": {"Robust": {"attack": "quick"}}, **keys}, out="out"
    )


def test_rows_can_be_finished_runs(finished):
    def robust(seed, **options):
        result = unshaken.evaluate(f"run{seed}", suite="quick", seed=seed, **options)
        return 100 * result.robust_accuracy

    before = {path: path.read_bytes() for path in Path("run0").iterdir()}
    rows = {"both": ["run0", "run1"], "one": "run1", "l2": {"run": "run0", "threats": "l2:1"}}
    figures = [{"title": "Loss", "metrics": ["loss"]}]
    settings = {"data": "toy.npz", "eps": 0.15, "epochs": 1}
    outcome = finished(rows | {"new": {}}, settings=settings, seeds=[0, 1, 2], figures=figures)
    both, one, l2, new = outcome.cells
    assert [cell["seeds"] for cell in outcome.cells] == [2, 1, 1, 3] and outcome.figures
    assert both["mean"] == pytest.approx((robust(0, eps=0.15) + robust(1, eps=0.15)) / 2)
    assert one["mean"] == pytest.approx(robust(1, eps=0.15)) and one["mean"] < robust(1)
    assert (l2["threat"], new["threat"], one["threat"]) == ("L2 1", "Linf 0.15", "Linf 0.15")
    assert finished({"as trained": "run1"}, title="b").cells[0]["threat"] == "Linf 0.05"
    assert before == {path: path.read_bytes() for path in Path("run0").iterdir()}

    shutil.rmtree("run1")
    shutil.copytree("run0", "run1")  # other weights under the same name are measured again
    again = finished({"one": "run1"}, settings=settings, title="c").cells[0]
    assert again["mean"] == pytest.approx(robust(0, eps=0.15))


def test_a_finished_run_runs_code_only_if_the_row_names_it(finished):
    Path("net.py").write_text("import toys\ndef build(): return toys.tiny_cnn()")
    unshaken.train("net.py:build", "toy.npz", eps=0.05, epochs=1, out="own")
    with pytest.raises(InputError, match="never runs code"):
        finished({"a": "own"}, settings={"model": "net.py:build"})
    assert finished({"a": {"run": "own", "model": "net.py:build"}}).cells[0]["mean"] is not None
    for row, message in [
        ({"run": "run0", "lr": 1}, "lr does not apply"),
        (["run0", "./run0"], "listed twice"),
        ("nowhere", "not a run folder"),
    ]:
        with pytest.raises(InputError, match=message):
            finished({"a": row})


def test_a_finished_run_keeps_its_held_out_images_unless_it_gets_a_test_set(finished):
    images, labels = patterns(100, seed=5)
    np.savez("whole.npz", images=images, labels=labels)
    unshaken.train(data="whole.npz", eps=0.05, epochs=1, test=20, out="held")
    cells = finished({"own": "held", "other": {"run": "held", "data": "toy.npz"}}).cells
    assert [cell["images"] for cell in cells] == [20, 40]
