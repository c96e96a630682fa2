"""The folders in tests/runs stand for those that users have saved.

Each was written by the release of its format.
"""

import json
import shutil

import pytest

import data
import runs
import score
import train
from conftest import EXAMPLES, ROOT, log, refusal, results
from explain import Explainer
from formats import encode
from scoring import pick_explainers, predict

SAVED = ROOT / "tests/runs"


def test_a_format_1_run_folder_opens():
    run = runs.load(SAVED / "format-1", "cpu", "float32")
    long = " ".join(
        ["the busy baker was happy today", "a nurse was cold"] * 80
    )  # through sparse attention
    rows = [
        encode(data.Example(texts, 0), run.tokenizer, 1024)
        for texts in [EXAMPLES[0].texts, (long,)]
    ]
    predictions = predict(run.model, rows, pick_explainers(run.model))
    expected = json.loads((SAVED / "format-1-expected.json").read_text())
    assert run.labels == data.NLI_LABELS
    for i in range(2):
        assert predictions[i].probabilities == pytest.approx(expected["probabilities"][i], abs=1e-5)
        assert predictions[i].rankings["own"].scores[::40] == pytest.approx(
            expected["scores"][i], abs=1e-5
        )


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "settings.json").write_text('{"format": 99}')
    assert "format 99" in refusal(["--out", str(tmp_path), "--resume"])


@pytest.mark.parametrize("name", ["format-2", "format-2-pte"])
def test_a_format_2_run_folder_opens(name):
    expected = json.loads((SAVED / "format-2-expected.json").read_text())[name]
    found = Explainer(SAVED / name, device="cpu")(
        *expected["texts"], *expected.get("choices", [])
    ).as_dict()
    assert found["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-5)
    assert found["words"] == [pytest.approx(word, abs=1e-5) for word in expected["words"]]
    assert found.get("explanation") == expected.get("explanation")


@pytest.mark.parametrize("name", ["format-1-unfinished", "format-2-unfinished"])
def test_an_unfinished_run_resumes(name, tmp_path):
    folder = shutil.copytree(SAVED / name, tmp_path / name)
    train.main(["--out", str(folder), "--resume"])
    assert results(folder)["train"]["resumed_from_step"] == 2
    assert log(folder)[:2] == log(SAVED / name) and log(folder)[2]["loss"] < log(folder)[1]["loss"]


def test_a_format_2_run_keeps_the_rows_and_words_of_its_own_file(tmp_path):
    """Today's rules would read its stars, its -1, its Chinese and its selected_text otherwise."""
    folder = shutil.copytree(SAVED / "format-2-own", tmp_path / "run")
    saved = json.loads((folder / "settings.json").read_text())
    saved["settings"]["dataset"] = str(SAVED / "format-2-own.csv")
    (folder / "settings.json").write_text(json.dumps(saved))
    train.main(["--out", str(folder), "--resume"])  # on other rows, it would be refused
    test = results(folder)["test"]
    assert results(folder)["train"]["resumed_from_step"] == 2 and test["rows"] == 4
    assert test["random"]["comp"] == pytest.approx(0.000867, abs=1e-4)  # as release 0.3.3 had it
    score.main([str(folder), "--dtype", "float32", "--out", str(tmp_path / "again.json")])
    assert json.loads((tmp_path / "again.json").read_text()) == test
    assert [word.text for word in Explainer(folder)("pilot 很好").words] == ["pilot", "很好"]
