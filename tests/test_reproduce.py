"""Every study, on stand-in data with the tiny encoder."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace

import pytest

import data
import record
import reproduce
import runs
import scoring
import studies
import train
import training
import tune
from conftest import QUESTIONS, ROOT, real_file, refusal
from files import UserError

UNREADABLE = QUESTIONS  # as the test rows of a run on pairs, which would refuse to encode them


@pytest.fixture
def small(tiny, toy, keyword_folder, tmp_path, monkeypatch):
    size = {
        "encoder": tiny,
        "max_steps": 1,
        "eval_size": 3,
        "train_size": 4,
        "device": "cpu",
        "dtype": "float32",
    }
    sizes = {
        "esnli": size | {"dataset": "toy"},
        "cose": size | {"dataset": "cose"},
        "best": size | {"epochs": 2},
    }
    sizes["accurate"] = sizes["hatexplain"] = sizes["best"]
    sizes["unguided"] = size | {"epochs": 3}
    sizes["grid"] = sizes["cose"] | {"lr": 1e-3}
    sizes["whole-cose"] = sizes["cose"]
    sizes["whole-esnli"] = sizes["whole-movies"] = sizes["esnli"]
    sizes["whole-sst"] = size | {"dataset": "$REFER_DATA/sst"}
    shutil.copytree(keyword_folder, tmp_path / "sst")
    monkeypatch.setitem(reproduce.SIZES, "laptop", sizes)
    pairs = replace(toy, train=toy.train[:4], val=toy.val[:3], test=toy.test[:3])
    for name in ("toy", "mnli", "hans", "cad"):
        monkeypatch.setitem(data.DATASETS, name, lambda _: pairs)
    questions = data.Dataset("cose", ("A", "B", "C"), QUESTIONS, QUESTIONS[:1], QUESTIONS)
    monkeypatch.setitem(data.DATASETS, "cose", lambda _: questions)
    monkeypatch.setattr(record, "RESULTS", tmp_path / "results")
    monkeypatch.setenv("REFER_DATA", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "results/laptop"


def test_each_run_is_trained_once_and_each_study_written(small, monkeypatch, capsys):
    trained, real = [], train.fit
    monkeypatch.setattr(
        train, "fit", lambda model, *rest: trained.append(model.settings) or real(model, *rest)
    )
    reproduce.main(["ood"])
    assert (
        len(trained) == 3 and "e-MNLI is not scored" in capsys.readouterr().err
    )  # two runs, and the judge
    reproduce.main([])
    files = [json.loads(path.read_text()) for path in small.glob("runs/*.json")]
    assert len(set(trained)) == len(trained) == len(files) + 3  # a judge for each data set
    assert all({"commit", "hardware", "settings"} <= found.keys() for found in files)
    assert all(("test" in found) != ("validation" in found) for found in files)
    papers = [found["settings"] for found in files if found["settings"]["method"] != "refer"]
    assert {(s["smoothing"], s["balance"], s["unguided_lr"], s["max_steps"]) for s in papers} == {
        (0, 1, 1, 1)
    }
    pages = {name: (small / f"{name}.md").read_text() for name in reproduce.STUDIES}
    assert pages["esnli"].count("\n| ") == 2 + 14 and pages["gradient"].count("±") == 8 * 8
    assert (
        "1 steps in float32, scored on 3 rows" in pages["esnli"]
        and (small / "esnli.png").stat().st_size
    )
    assert pages["faithful"].count("±") == 2 * 6 + 1  # two rows of three seeds, and the note
    whole = reproduce.saved(studies.Run("whole-esnli"), "laptop")
    assert whole["val"]["accuracy"] == whole["val loo"]["accuracy"]
    assert len({whole[name]["comp"] for name in ("val", "val loo", "test")}) > 1
    best = reproduce.saved(studies.Run("best"), "laptop")["test"]
    assert f"| {best['paper']['token_f1']:.3f} |  | {best['paper']['auprc']:.3f} |" in pages["best"]
    sst = reproduce.saved(studies.Run("whole-sst"), "laptop")
    assert sst["settings"]["dataset"] == "$REFER_DATA/sst"  # and not this machine's path
    own, loo = (sst[name]["comp"] - sst[name]["suff"] for name in ("test", "loo"))
    assert f"| 3 | {own:.3f} | {loo:.3f} |" in pages["tasks"]
    assert [found["validation"]["rows"] for found in files if "validation" in found] == [1] * 9

    monkeypatch.setattr(train, "train", None)
    reproduce.main([])
    assert pages == {name: (small / f"{name}.md").read_text() for name in reproduce.STUDIES}


def test_a_file_that_arrives_later_is_scored_on_the_same_weights(small, tmp_path):
    reproduce.main(["errors"])
    before = reproduce.saved(studies.REFER, "laptop")
    (tmp_path / "emnli").mkdir()
    (tmp_path / "emnli/emnli.csv").write_text(
        "premise,hypothesis,label\nhe was *sad*,he was *hot*,neutral\n"
    )
    reproduce.main(["errors"])
    after = reproduce.saved(studies.REFER, "laptop")
    assert after.pop("e-MNLI")["rows"] == 1 and after == before


def test_the_grid_is_scored_at_half_on_validation_rows_alone(small, toy, monkeypatch):
    no_test = replace(toy, test=UNREADABLE)
    monkeypatch.setitem(data.DATASETS, "cose", lambda _: no_test)
    reproduce.main(["weights"])
    page = (small / "weights.md").read_text()
    for run in studies.GRID:
        model = (trained := runs.load(f"runs/laptop/{run.name}", "cpu", "float32")).model
        rows = training.prepare(no_test, "val", trained)
        figures = scoring.score(model, scoring.test(model, rows, scoring.pick_explainers(model)))
        cells = page.partition(f"| {run.faithfulness}, {run.plausibility} | ")[2].split(" | ")
        expected = [
            found["by_k"]["50"][key]
            for found in (figures, figures["random"])
            for key in ("comp", "suff")
        ]
        assert [float(cells[i]) for i in (1, 2, 5, 6)] == pytest.approx(expected, abs=6e-4)
        assert cells[1:3] != cells[5:7]  # or the line above could not tell own from random


def test_tuning_scores_validation_rows_alone(tiny, toy, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(record, "RESULTS", tmp_path)
    monkeypatch.setitem(
        data.DATASETS, "toy", lambda _: replace(toy, val=toy.val[:5], test=UNREADABLE)
    )
    changes = json.dumps(
        {"dataset": "toy", "encoder": tiny, "max_steps": 1, "train_size": 4, "k": [20]}
    )
    tune.main([changes])
    figures = json.loads(capsys.readouterr().out.partition(changes)[2])
    assert figures["rows"] == 5 and {"comp", "suff"} <= figures.keys() & figures["random"].keys()
    (kept,) = (json.loads(path.read_text()) for path in tmp_path.glob("tune/*.json"))
    assert kept["validation"] == figures and kept["settings"]["k"] == [20]


def test_results_of_another_size_are_refused(small, monkeypatch):
    reproduce.main(["errors"])
    monkeypatch.setitem(reproduce.SIZES["laptop"]["esnli"], "max_steps", 2)
    assert "has max_steps 1, not 2" in refusal(["errors"], reproduce)


def test_a_failed_run_does_not_stop_the_others(small, monkeypatch):
    def fit(model, *rest, real=train.fit):
        if not model.settings.faithfulness and model.settings.method == "refer":
            raise UserError("not finite")
        return real(model, *rest)

    monkeypatch.setattr(train, "fit", fit)
    assert "no page for example" in refusal(["example", "errors"], reproduce)
    assert [path.name for path in small.glob("*.md")] == ["errors.md"]


WITH_WORKERS = """
import os, pathlib, signal
import record, reproduce, studies, train

# A pytest started in the background passes on "ignore".
signal.signal(signal.SIGINT, signal.default_int_handler)
record.RESULTS = pathlib.Path("results")
reproduce.SIZES["laptop"]["esnli"] = {size}
reproduce.STUDIES = {{"example": studies.STUDIES["example"]}}
real = train.fit
die = lambda: os.kill(os.getpid(), signal.SIGKILL)
train.fit = lambda model, *rest: real(model, *rest) if {lives} else die()
if __name__ == "__main__":
    reproduce.main(["--workers", "2"])
"""


def with_workers(folder, tiny, steps, lives="True"):
    """A study of two runs. Workers import the script, and so get its stand-ins."""
    size = {
        "encoder": tiny,
        "max_steps": steps,
        "epochs": 1000,
        "eval_size": 3,
        "device": "cpu",
        "dtype": "float32",
    }
    (folder / "study.py").write_text(WITH_WORKERS.format(size=size, lives=lives))
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "experiments")])}
    pipe = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [sys.executable, "study.py"], cwd=folder, env=env, start_new_session=True, **pipe
    )


def test_a_killed_worker_costs_only_its_own_run(tiny, tmp_path):
    process = with_workers(tmp_path, tiny, 1, lives="model.settings.faithfulness")
    said = process.communicate(timeout=200)[1]
    assert (
        process.returncode == 1
        and f"{studies.BARE.name} was killed" in said
        and "no page for example" in said
    )
    assert [path.stem for path in tmp_path.glob("results/laptop/runs/*")] == [studies.REFER.name]


def test_ctrl_c_saves_every_workers_run(tiny, tmp_path):
    process = with_workers(tmp_path, tiny, 100_000)
    while (
        process.poll() is None
        and sum(bool(p.stat().st_size) for p in tmp_path.glob("runs/laptop/*/log.jsonl")) < 2
    ):
        time.sleep(0.05)
    os.killpg(process.pid, signal.SIGINT)
    said = process.communicate(timeout=200)[1]
    assert process.returncode == 130 and "goes on from here" in said and "Traceback" not in said
    assert len(list(tmp_path.glob("runs/laptop/*/checkpoint.pt"))) == 2


@pytest.mark.parametrize(
    "name, faithfulness", [("REFER+FP", 1), ("UNIREX (DLM+FP)", 0), ("our default", 0)]
)
def test_the_papers_table_mixes_conventions_in_faithfulness_alone(name, faithfulness):
    keys = ("comp", "suff", "token_f1", "auprc")
    found = studies.as_printed(name, dict.fromkeys(keys, 0) | {"paper": dict.fromkeys(keys, 1)})
    assert [found[key] for key in keys] == [faithfulness, faithfulness, 1, 1]


def test_at_the_papers_size_the_best_run_is_the_default_one():
    best = studies.Run("best")
    assert reproduce.result_name(best, "paper") == reproduce.result_name(studies.REFER, "paper")
    assert "audit" in reproduce.wanted(best, "paper")


def test_the_papers_size_trains_with_the_papers_settings(small, monkeypatch):
    stand_in = reproduce.SIZES["laptop"]["esnli"]
    monkeypatch.setitem(reproduce.SIZES, "paper", dict.fromkeys(reproduce.SIZES["paper"], stand_in))
    reproduce.main(["errors", "best", "--preset", "paper"])
    files = small.parent.glob("*/runs/*.json")
    found = [json.loads(path.read_text())["settings"] for path in files]
    assert sorted(settings["plausibility"] for settings in found) == [0, 1]  # the others are shared
    assert {(settings["preset"], settings["lr"]) for settings in found} == {("paper", 2e-5)}
    assert sorted(path.name for path in small.parent.glob("paper/*.md")) == ["best.md", "errors.md"]


def test_the_experiments_own_data_sets():
    folder = str(real_file("sst").parent)
    small, more = (data.load_dataset(name, folder) for name in ("esnli-small", "esnli-more"))
    assert len(more.train) == len(small.train) + 28_421
    assert (more.val, more.test) == (small.val, small.test)
    held_out = {example.texts[0] for example in more.val + more.test}
    assert not held_out & {example.texts[0] for example in more.train[len(small.train) :]}
    texts = data.load_dataset("sst-texts", folder)
    assert {example.label for example in texts.train + texts.val + texts.test} == {data.NO_LABEL}
