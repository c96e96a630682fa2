"""Every study, on stand-in data with the tiny encoder."""

import json
from dataclasses import replace

import pytest

import data
import record
import reproduce
import studies
import train
from conftest import QUESTIONS


@pytest.fixture
def small(tiny, toy, tmp_path, monkeypatch):
    size = {"encoder": tiny, "max_steps": 1, "eval_size": 3, "train_size": 4, "device": "cpu", "dtype": "float32"}
    sizes = {"esnli": size | {"dataset": "toy"}, "cose": size | {"dataset": "cose"}, "best": size | {"epochs": 1}}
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
    monkeypatch.setattr(train, "fit", lambda model, *rest: trained.append(model.settings) or real(model, *rest))
    reproduce.main(["ood"])
    assert len(trained) == 3 and "left out e-MNLI" in capsys.readouterr().err  # two runs, and the judge
    reproduce.main([])
    files = [json.loads(path.read_text()) for path in small.glob("runs/*.json")]
    assert len(set(trained)) == len(trained) == len(files) + 2  # a judge for each data set
    assert all({"commit", "hardware", "settings", "test"} <= found.keys() for found in files)
    pages = {name: (small / f"{name}.md").read_text() for name in studies.STUDIES}
    assert pages["esnli"].count("\n| ") == 2 + 14 and pages["gradient"].count("±") == 8 * 7
    assert "1 steps, 3 test rows" in pages["esnli"] and (small / "esnli.png").stat().st_size
    assert all(found["validation"]["rows"] == 1 for found in files if "validation" in found)

    monkeypatch.setattr(train, "main", None)
    reproduce.main([])
    assert pages == {name: (small / f"{name}.md").read_text() for name in studies.STUDIES}


def test_a_file_that_arrives_later_is_scored_on_the_same_weights(small, tmp_path):
    reproduce.main(["errors"])
    before = reproduce.saved(studies.REFER, "laptop")
    (tmp_path / "emnli").mkdir()
    (tmp_path / "emnli/emnli.csv").write_text("premise,hypothesis,label\nhe was *sad*,he was *hot*,neutral\n")
    reproduce.main(["errors"])
    after = reproduce.saved(studies.REFER, "laptop")
    assert after.pop("e-MNLI")["rows"] == 1 and after == before


def test_the_paper_preset_trains_its_best_run_once():
    assert reproduce.result_name(studies.Run("best"), "paper") == reproduce.result_name(studies.REFER, "paper")
