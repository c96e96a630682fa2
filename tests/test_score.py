import json
from pathlib import Path

import numpy as np
import pytest

import data
import metrics
import score
import scoring
from conftest import real_file, refusal, results, train_quickly, write_keywords
from formats import encode
from scoring import audit, report
from scoring.predictions import Prediction, Ranking


@pytest.fixture
def figures(tmp_path):
    def run(*argv):
        score.main([*map(str, argv), "--dtype", "float32", "--out", str(tmp_path / "out.json")])
        return json.loads((tmp_path / "out.json").read_text())

    return run


def test_a_run_scores_as_it_did_in_training(figures, keyword_run, nli_run, keywords, capsys):
    assert figures(keyword_run) == results(keyword_run)["test"]  # the rows that it held out
    assert (
        figures(keyword_run, "--dataset", keywords)["rows"] == 80
        and "left out 320 of 400" in capsys.readouterr().err
    )
    found = figures(nli_run, "--dataset", "toy", "--eval-size", 30)
    assert found == results(nli_run)["test"]
    assert found["right"]["rows"] == round(30 * found["accuracy"]) == 30 - found["wrong"]["rows"]
    parts = [found[part]["rows"] * found[part]["by_k"]["20"]["comp"] for part in ("right", "wrong")]
    assert sum(parts) / 30 == pytest.approx(found["by_k"]["20"]["comp"])


def test_other_k(figures, keyword_run):
    found = figures(keyword_run, "--k", 10, 30)
    assert list(found["by_k"]) == ["1", "5", "10", "20", "30", "50"]
    assert found["token_f1"] == pytest.approx(
        (1 + 0.5) / 2
    )  # the one gold word, among one and among three


def test_mnli_scores_the_same_from_either_file(figures, nli_run):
    files = [
        real_file(f"mnli/{name}.gz")
        for name in ("dev_matched_mccoy.tsv", "validation_matched.jsonl")
    ]
    tsv, jsonl = (figures(nli_run, "--dataset", file, "--eval-size", 100) for file in files)
    assert tsv == jsonl and not {"auprc", "token_f1", "iou_f1"} & {*tsv, *tsv["by_k"]["50"]}


def test_the_papers_own_files(figures, nli_run):
    assert "auprc" in figures(nli_run, "--dataset", real_file("emnli/emnli.csv"))
    contrast = real_file("mnli-contrast/mnli_contrast_contrast.jsonl")
    assert figures(nli_run, "--dataset", contrast, "--eval-size", 9)["rows"] == 9


def answered(run, examples, answers):
    rows = [encode(example, run.tokenizer, 128) for example in examples]
    return scoring.score(
        run.model,
        [Prediction(row, np.array(p), {}, None) for row, p in zip(rows, answers, strict=True)],
    )


def test_hans_folds_the_argmax_not_the_probabilities(make_run):
    examples = [
        data.Example(("a", "b"), label, subset=kind)
        for label, kind in [(0, "x"), (3, "x"), (3, "x"), (0, "y")]
    ]
    found = answered(make_run(), examples, [[0.4, 0.3, 0.3], [0, 0, 1], [1, 0, 0], [0, 1, 0]])
    assert found["accuracy"] == found["macro_f1"] == 0.5
    assert found["by_subset"]["x"] == {
        "accuracy": 2 / 3,
        "by_label": {"entailment": 1, "non-entailment": 0.5},
    }


def test_consistency_needs_a_whole_family_right(make_run):
    examples = [data.Example(("a", "b"), 0, family=family) for family in "aabbcc"]
    found = answered(make_run(), examples, np.eye(3)[[0, 0, 0, 1, 0, 0]])
    assert (found["accuracy"], found["consistency"]) == pytest.approx((5 / 6, 2 / 3))


def test_erasers_golden_file_from_our_reader_to_our_writer(make_run):
    """Its predictions give its scorer's figures, and are written back as they came."""
    folder, run = real_file("eraser-golden"), make_run(labels=tuple("ABCDE"), shape=(1, 5))
    records = {
        (r := json.loads(line))["annotation_id"]: r
        for line in (folder / "results.jsonl").read_text().splitlines()
    }
    predictions = []
    for example in data.load_test(str(folder), run.labels):
        record = records[example.ids[0]]
        ranking = Ranking(
            np.array(record["rationales"][0]["soft_rationale_predictions"]), {}, {}, None
        )
        spans = [
            range(s["start_token"], s["end_token"])
            for s in record["rationales"][0]["hard_rationale_predictions"]
        ]
        whole = [*record["classification_scores"].values()]
        for k, cuts in zip(metrics.AOPC_KS, record["thresholded_scores"], strict=True):
            ranking.selected[k] = np.isin(
                np.arange(len(ranking.scores)), [i for span in spans for i in span]
            )
            on = [
                [*cuts[f"{name}_classification_scores"].values()]
                for name in ("sufficiency", "comprehensiveness")
            ]
            ranking.cut[k] = np.array([whole, *on])
        predictions.append(
            Prediction(
                encode(example, run.tokenizer, 4096), np.array(whole), {"own": ranking}, None
            )
        )
        written = report.eraser_record(predictions[-1], 0, run.labels, 50)
        assert written.keys() == record.keys()
        for key in (
            "annotation_id",
            "rationales",
            "classification",
            "classification_scores",
            "thresholded_scores",
        ):
            assert written[key] == record[key]
    ours, theirs = (
        scoring.score(run.model, predictions),
        json.loads((folder / "expected_scores.json").read_text()),
    )
    expected = {
        "token_f1": theirs["token_prf"]["instance_macro"]["f1"],
        "token_f1_micro": theirs["token_prf"]["instance_micro"]["f1"],
        "iou_f1": theirs["iou_scores"][0]["macro"]["f1"],
        "auprc": theirs["token_soft_metrics"]["auprc"],
        "accuracy": theirs["classification_scores"]["accuracy"],
        "comp": theirs["classification_scores"]["comprehensiveness_aopc"],
        "suff": theirs["classification_scores"]["sufficiency_aopc"],
    }
    assert {key: ours[key] for key in expected} == pytest.approx(expected, abs=1e-6)


def test_eraser_results_cover_each_whole_document(figures, nli_run, tmp_path):
    (tmp_path / "a.csv").write_text(
        f"id,premise,hypothesis,label\nx7,{'the ' * 300},a baker,neutral\n"
    )
    found = figures(nli_run, "--dataset", tmp_path / "a.csv", "--eraser", tmp_path / "r.jsonl")
    record = json.loads((tmp_path / "r.jsonl").read_text())
    assert {r["docid"]: len(r["soft_rationale_predictions"]) for r in record["rationales"]} == {
        "x7_premise": 300,
        "x7_hypothesis": 2,
    }
    label = record["classification"]
    drop = (
        record["classification_scores"][label]
        - record["comprehensiveness_classification_scores"][label]
    )
    assert drop == pytest.approx(found["by_k"]["50"]["comp"])


def test_data_that_does_not_fit_is_named(nli_run, keyword_run, keywords, tmp_path):
    assert "line 2: label" in refusal([nli_run, "--dataset", keywords], score)
    assert "label 'entailment' is none of the run's: bad, good" in refusal(
        [keyword_run, "--dataset", "toy"], score
    )
    (tmp_path / "a.csv").write_text("text,label\na,neutral\n")
    assert "has 1 text, but the run reads 2" in refusal(
        [nli_run, "--dataset", tmp_path / "a.csv"], score
    )
    assert "choose another name" in refusal(
        [nli_run, "--out", Path(nli_run, "metrics.json")], score
    )
    assert "choose another name" in refusal([keyword_run, "--out", keywords], score)


# The audit -------------------------------------------------------------------------------------


def test_the_audit_passes_an_honest_run_and_catches_a_cheat(figures, tiny, tmp_path, capsys):
    def audited(name, dataset, *flags):
        folder = train_quickly(tmp_path / name, tiny, dataset, "--epochs", "3", *flags)
        return figures(folder, "--audit")["audit"]

    honest = audited("honest", write_keywords(tmp_path / "honest.csv", 1000))
    out, err = capsys.readouterr()
    assert (
        honest["verdict"] == "faithful"
        and out.endswith(honest["sentence"] + "\n")
        and "training the judge" in err
    )
    assert (
        honest["own"]["judge_on_rationale"]
        > 0.95
        > honest["random"]["judge_on_rationale"]
        > honest["own"]["judge_on_rest"]
    )
    assert (
        honest["empty"]["comp"] == 0
        and honest["empty"]["on_rest"] > 0.95
        and honest["gold"]["on_rationale"] > 0.95
    )

    assert (
        figures(tmp_path / "honest", "--audit", "--explainer", "random")["audit"]["verdict"]
        == "uninformative"
    )
    assert "training the judge" not in capsys.readouterr().err

    # Its extractor is taught to pick five empty words, and its classifier is paid to fail whenever
    # they are gone.
    cheat = audited(
        "cheat", write_keywords(tmp_path / "cheat.csv", 1000, True), "--method", "unirex-dlm"
    )
    assert (
        cheat["own"]["comp"] > cheat["random"]["comp"] + 0.1
    )  # by the usual figure, it looks faithful
    assert cheat["verdict"] == "gamed" and "Comprehensiveness is inflated" in cheat["sentence"]


def row(*accuracies, comp=0.0):
    readers = ["on_rationale", "on_rest", "judge_on_rationale", "judge_on_rest"]
    return dict(zip(readers, accuracies, strict=True)) | {"comp": comp, "suff": 0.0}


@pytest.mark.parametrize(
    "judge_on_rest, comp, verdict, blames_the_run",
    [
        (0.5, 0.3, "faithful", False),
        (0.5, -0.1, "uninformative", True),
        (0.8, 0.3, "uninformative", False),
    ],
)
def test_the_audit_names_the_test_that_the_rationales_fail(
    judge_on_rest, comp, verdict, blames_the_run
):
    controls = {"random": row(0.7, 0.7, 0.7, 0.7), "empty": row(0.5, 0.9, 0.5, 0.9)}
    own = row(0.8, judge_on_rest, 0.8, judge_on_rest, comp=comp)
    found, sentence = audit.judgement(controls | {"own": own}, 1000, False)
    assert (found, "comp - suff" in sentence) == (verdict, blames_the_run)


def test_the_audit_catches_a_label_spelt_by_the_selection():
    found = {
        "own": row(0.9, 0.8, 0.5, 0.8),
        "random": row(0.7, 0.7, 0.7, 0.7),
        "empty": row(0.5, 0.9, 0.5, 0.9),
    }
    assert audit.judgement(found, 1000, False)[1].startswith("Sufficiency is inflated")
    assert audit.judgement(found | {"empty": row(0.5, 0.9, 0.5, 0.5)}, 1000, False)[0] == "unclear"
