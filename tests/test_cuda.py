"""Whole runs on a GPU. They are skipped without one."""

import math

import pytest
import torch

import explain
import runs
import score
import train
from baselines import METHODS
from conftest import interrupt, log, results, rows_of, train_quickly
from formats import collate
from hardware import autocast
from scoring import pick_explainers, predict

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
HALVES = ["bfloat16", "float16"]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("method", METHODS)
def test_every_method_trains_and_explains(tiny, tiny_t5, keywords, tmp_path, capsys, method, dtype):
    writes = METHODS[method].writes
    if writes and dtype == "float16":
        dtype = "float32"  # what a card without bfloat16 gives T5
    flags = f"--device cuda --dtype {dtype} --method {method} --epochs 1 --eval-size 8".split()
    train_quickly(tmp_path, tiny_t5 if writes else tiny, keywords, *flags)
    losses = [record["loss"] for record in log(tmp_path)]
    assert len(losses) >= 10 and all(map(math.isfinite, losses))
    for device in ("cuda", "cpu"):
        capsys.readouterr()
        explain.main([str(tmp_path), "--device", device, "the baker was happy"])
        assert "baker" in capsys.readouterr().out


@pytest.mark.parametrize("dtype", HALVES)
def test_slopes_teach_in_16_bits_as_in_32(keyword_run, dtype):
    run = runs.load(keyword_run, "cuda", dtype)
    rows = rows_of(run, [runs.Example(("the tall baker was happy at home " * 10,))])
    batch = collate(rows, "cuda")
    lessons = []
    for each in ("float32", dtype):
        torch.manual_seed(0)
        effects = torch.zeros(1, 2, 70, device="cuda", requires_grad=True)
        with autocast("cuda", each):
            error = run.model.error_on_slopes(effects, batch)
        lessons += torch.autograd.grad(error.sum(), effects)
    assert (lessons[0] - lessons[1]).norm() < 0.2 * lessons[0].norm()


@pytest.mark.parametrize("dtype", HALVES)
def test_an_interrupted_run_resumes_and_finds_the_keyword(
    tiny, keywords, tmp_path, monkeypatch, dtype
):
    argv = f"--preset laptop --dtype {dtype} --lr 1e-2 --save-every 7 --resume".split()
    argv += ["--encoder", tiny, "--dataset", keywords, "--out", str(tmp_path)]
    interrupt(argv, monkeypatch, steps=9)
    train.main(argv)
    found = results(tmp_path)
    assert runs.describe(tmp_path)[0].device == "cuda"
    assert found["train"]["resumed_from_step"] == 7
    assert found["test"]["accuracy"] > 0.95 and found["test"]["auprc"] > 0.95
    score.main([str(tmp_path), "--audit", "--eval-size", "20"])


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("explainer", [None, "loo", "gate", "gxi", "ig"])
def test_scores_in_16_bits_follow_the_cpus(keyword_run, explainer, dtype):
    found = []
    for run in (runs.load(keyword_run, "cpu", "float32"), runs.load(keyword_run, "cuda", dtype)):
        rows = rows_of(run, [runs.Example(("the tall baker was happy at home",))])
        (prediction,) = predict(run.model, rows, pick_explainers(run.model, explainer))
        found.append(torch.from_numpy(prediction.ranking.scores))
    assert (found[0] - found[1]).norm() < 0.2 * found[0].norm()
