import copy
import functools
import hashlib
import http.server
import math
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import data
import hardware
import runs
import scoring
import settings
import train
import training
from conftest import ROOT, assert_same_run, interrupt, log, real_file, refusal, results, rows_of
from files import fetch
from hardware import devices, ranks
from pretrained import hub
from scoring import pick_explainers, predict, score
from training import journal

RATIONALE_KEYS = {"comp", "suff", "token_f1", "token_f1_micro", "iou_f1", "auprc", "by_k", "paper"}
RATIONALE_KEYS |= {"highlighted_rows"}


@pytest.fixture
def flags(tiny, tmp_path, monkeypatch):
    """A run of 3 epochs of 5 steps, in a scratch working directory."""
    monkeypatch.chdir(tmp_path)
    rest = (
        "--preset laptop --device cpu --train-size 36 --batch-size "
        "8 --eval-size 20 --epochs 3 --lr 1e-3"
    )
    return ["--encoder", tiny, *rest.split()]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_run_from_flags_to_table(flags, capsys, dtype, toy):
    train.main([*flags, "--dtype", dtype, "--k", "30", "50", "--max-length", "16"])
    out, err = capsys.readouterr()
    assert out.startswith("preset laptop") and out.splitlines()[0].endswith(f"on cpu in {dtype}")
    assert "36 rows, a seeded sample of 1,280" in out and "truncated to 16 tokens" in err
    assert "toy (synthetic), 20 test rows" in out and out.count("  why ") == 3
    files = "settings.json tokenizer.json model.pt seen.npz log.jsonl examples.html metrics.json"
    assert set(os.listdir("runs/toy")) == set(files.split())
    speed, test = results("runs/toy")["train"], results("runs/toy")["test"]
    assert set(speed) == {"seconds", "examples_per_second", "resumed_from_step"}
    assert (
        set(test)
        == {"rows", "accuracy", "macro_f1", "random", "right", "wrong", "auto"} | RATIONALE_KEYS
    )
    assert set(test["random"]) == RATIONALE_KEYS and set(test["paper"]) == {
        "comp",
        "suff",
        "token_f1",
        "auprc",
    }
    assert list(test["by_k"]) == ["1", "5", "10", "20", "30", "50"]
    assert [line["step"] for line in log("runs/toy") if "val" in line] == [5, 10, 15]

    assert set(test["auto"]) >= {"size", "token_f1", "iou_f1", "comp", "suff", "same_label"}

    run = runs.load(shutil.move("runs/toy", "moved"), "cpu", dtype)
    rows = training.prepare(toy, "test", run)
    assert score(run.model, scoring.test(run.model, rows, pick_explainers(run.model))) == test


def test_with_no_highlights_the_estimator_finds_the_planted_words(tiny, tmp_path, keywords):
    quick = (
        "--preset laptop --dtype float32 --plausibility 0 --effect 0 --epochs 6 --lr 1e-2".split()
    )
    quick += ["--encoder", tiny, "--dataset", keywords]
    train.main([*quick, "--out", str(tmp_path / "on")])
    # Without an estimator the extractor's gradient is 0 (test_refer.py), so more steps would change
    # nothing.
    train.main([*quick, "--out", str(tmp_path / "off"), "--estimator", "none", "--max-steps", "3"])
    on, off = (results(tmp_path / name)["test"] for name in ("on", "off"))
    assert on["auprc"] > 0.9 and off["auprc"] < off["random"]["auprc"] + 0.15


def test_the_seed_decides_the_figures(flags):
    for seed in "110":
        train.main([*flags, "--seed", seed])
    assert_same_run("runs/toy", "runs/toy-2")
    assert results("runs/toy")["test"] != results("runs/toy-3")["test"]


@pytest.mark.parametrize(("steps", "checkpoint"), [(0, 0), (2, 0), (4, 3), (5, 5), (13, 12)])
def test_resuming_is_exact(flags, monkeypatch, steps, checkpoint):
    monkeypatch.setitem(settings.PRESETS, "laptop", {"dropout": 0.1, "patience": 9})
    train.main([*flags, "--out", "whole"])
    interrupt([*flags, "--save-every", "3"], monkeypatch, steps)
    train.main(["--resume"])  # the folder and its settings are found again
    assert results("runs/toy")["train"]["resumed_from_step"] == checkpoint
    assert_same_run("whole", "runs/toy")


def test_a_killed_process_resumes_exactly(flags):
    flags += ["--epochs", "20", "--save-every", "1"]
    train.main([*flags, "--out", "whole"])
    command = [sys.executable, "-u", ROOT / "train.py", *flags, "--out", "killed"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line.startswith("step 10:"))
        process.kill()
    train.main([*flags, "--out", "killed", "--resume"])
    assert results("killed")["train"]["resumed_from_step"] >= 9
    assert_same_run("whole", "killed")


def test_stops_early_and_tests_the_best_weights(flags, monkeypatch):
    scores, seen = iter([0.1, 0.5, 0.4, 0.3, 0.9]), []

    def validate(model, rows):
        seen.append(model.task.head.weight.clone())
        return {"score": next(scores), "accuracy": 0.0}

    def test(model, *arguments):
        assert model.task.head.weight.equal(seen[1])
        return predict(model, *arguments)

    monkeypatch.setattr(training, "validate", validate)
    monkeypatch.setattr("scoring.predictions.predict", test)
    train.main([*flags, "--epochs", "9"])
    assert len(log("runs/toy")) == 20 and not seen[1].equal(seen[3])


def test_without_the_plausibility_loss_highlights_play_no_part(flags, monkeypatch, toy):
    train.main([*flags, "--plausibility", "0"])
    bare = [
        [data.Example(e.texts, e.label) for e in split] for split in (toy.train, toy.val, toy.test)
    ]
    monkeypatch.setitem(data.DATASETS, "toy", lambda _: data.Dataset("bare", toy.labels, *bare))
    train.main([*flags, "--plausibility", "0"])
    with_them, without = (
        [(x["loss"], x.get("val", {}).get("score")) for x in log(f)]
        for f in ("runs/toy", "runs/toy-2")
    )
    assert with_them == without


def test_a_run_is_never_overwritten(flags):
    train.main([*flags, "--out", "run"])
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    assert "already holds a run" in refusal([*flags, "--out", "run"])
    assert "--lr 0.001, not 0.5" in refusal([*flags, "--out", "run", "--resume", "--lr", "0.5"])
    assert "neither a run nor an empty folder" in refusal([*flags, "--out", ".", "--resume"])
    train.main([*flags, "--out", "run", "--resume"])
    assert before == {path: path.read_bytes() for path in Path("run").iterdir()}


def test_resuming_on_other_rows_is_refused(flags, monkeypatch, toy):
    interrupt([*flags, "--save-every", "5"], monkeypatch, 6)
    monkeypatch.setitem(
        data.DATASETS, "toy", lambda _: data.Dataset("toy", toy.labels, toy.test, toy.val, toy.test)
    )
    assert "other toy rows" in refusal(["--resume"])


@pytest.mark.parametrize("name", ["checkpoint.pt", "settings.json", "tokenizer.json"])
def test_a_damaged_run_folder_is_named(flags, monkeypatch, name):
    interrupt([*flags, "--save-every", "5"], monkeypatch, 6)
    os.truncate(f"runs/toy/{name}", 100)
    assert f"{name}: cannot be read" in refusal(["--resume"])


def test_a_loss_that_is_not_finite_stops_the_run(flags):
    assert "the loss or a weight is not finite" in refusal([*flags, "--lr", "1e30"])
    assert "the validation score is not finite" in refusal(
        [*flags, "--lr", "1e30", "--max-steps", "1"]
    )


@pytest.mark.parametrize("name", ["./no/such/folder", "/no-such-folder", "two words"])
def test_a_mistyped_encoder_is_named(flags, name):
    assert f"{name} is neither a folder" in refusal([*flags, "--encoder", name])


@pytest.mark.parametrize(
    "bad",
    [
        "--k 0",
        "--k 50 150",
        "--train-size -1",
        "--eval-size 0",
        "--lr nan",
        "--plausibility inf",
        "--device tpu",
    ],
)
def test_nonsense_flags_are_refused(flags, bad):
    assert bad.split()[0] in refusal([*flags, *bad.split()])
    assert not os.listdir()


def test_presets_follow_the_device(monkeypatch):
    assert settings.resolve(device="cpu").preset == "laptop"
    paper = settings.resolve(preset="paper", batch_size=4)
    assert (paper.encoder, paper.lr, paper.epochs) == (settings.BIGBIRD, 2e-5, 10)
    assert (paper.patience, paper.train_size, paper.batch_size) == (5, None, 4)

    monkeypatch.setattr(hardware, "pick_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: Mock(total_memory=16e9))
    assert settings.resolve(dtype="float32").encoder == settings.MINILM  # for toy
    one = settings.resolve(dtype="float32", dataset="esnli")
    assert (one.encoder, one.epochs, one.train_size) == (settings.BIGBIRD, 1, None)
    assert (one.batch_size, one.batch_tokens) == (256, 5632)
    monkeypatch.setattr(ranks, "WORLD", 4)
    assert settings.resolve(dtype="float32", dataset="esnli").batch_size == 1024
    assert settings.resolve(dtype="float32", dataset="esnli", preset="paper").batch_size == 32


def test_a_run_from_a_large_card_takes_smaller_parts_here(flags, monkeypatch):
    interrupt([*flags, "--preset", "gpu", "--batch-tokens", "40000"], monkeypatch, 1)
    assert runs.settings_for(Path("runs/toy"), True, {}).batch_tokens == 4096
    train.main(["--resume", "--batch-tokens", "40000"])
    assert runs.load("runs/toy", "cpu").model.settings.batch_tokens == 4096


def test_float16_takes_a_first_step_with_no_rows(make_run):
    """As a process may under torchrun."""
    assert "loss" not in train.Trainer(make_run(dtype="float16").model).step([], 1e-3)


def test_a_card_without_bfloat16_gets_float16_but_not_for_t5(monkeypatch):
    monkeypatch.setattr(hardware, "pick_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr(devices, "has_bf16", lambda _: False)
    assert runs.configure().dtype == "float16"
    assert runs.configure(method="pte").dtype == "float32"
    assert "cannot run in float16" in refusal(["--method", "etp", "--dtype", "float16"])


def test_the_loss_scale_changes_no_update_and_an_overflow_changes_nothing(make_run):
    def step(scale):
        run = make_run()
        trainer = train.Trainer(run.model.train())
        trainer.step(rows_of(run), 1e-3)  # so that the extractor's heads are not 0
        before = copy.deepcopy(run.model.state_dict())
        trainer.scaler = torch.GradScaler("cpu", init_scale=scale)
        trainer.step(rows_of(run), 1e-3)
        return before, run.model.state_dict()

    before, after = step(1.0)
    assert not before["extractor.head.weight"].equal(after["extractor.head.weight"])
    torch.testing.assert_close(step(2.0**12)[1], after)
    torch.testing.assert_close(*step(math.inf), atol=0, rtol=0)


@pytest.mark.parametrize(("writing", "saved"), [(1, [3, 6, 9, 12, 15]), (6, [3, 12, 15])])
def test_checkpoints_follow_the_clock(flags, monkeypatch, writing, saved):
    """A step takes 50 s. A checkpoint that takes 6 s to write is worth it only every 400 s."""
    clock = Mock(perf_counter=time.perf_counter)
    clock.monotonic.return_value = 0
    steps = []

    def step(*_):
        clock.monotonic.return_value += 50
        return {"loss": 1.0}

    def save(self, path, contents, real=journal.Journal.save):
        real(self, path, contents)
        if path.name == runs.CHECKPOINT:
            steps.append(self.state.step)
            clock.monotonic.return_value += writing

    monkeypatch.setattr(journal, "time", clock)
    monkeypatch.setattr(journal.Journal, "save", save)
    monkeypatch.setattr(train.Trainer, "step", step)
    train.main(flags)
    assert steps == saved


def test_a_run_says_how_long_it_will_take(flags, monkeypatch, capsys):
    clock = Mock(perf_counter=time.perf_counter, monotonic=lambda: 60 * step.call_count)
    step = Mock(return_value={"loss": 1.0})
    monkeypatch.setattr(journal, "time", clock)
    monkeypatch.setattr(train.Trainer, "step", step)
    monkeypatch.setattr(journal, "FORECAST_STEPS", 4)
    train.main(flags)
    # 11 steps are left, and 40 rows to score are like 5 more.
    assert capsys.readouterr().out.count("expect this run to take about 16 minutes more") == 1


# Downloads, from a server on loopback ----------------------------------------------------------


@pytest.fixture
def server(tmp_path):
    folder = tmp_path / "served"
    folder.mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=[0.01], daemon=True).start()
        yield folder, f"http://127.0.0.1:{httpd.server_port}"
        httpd.shutdown()


@pytest.fixture
def publisher(server, monkeypatch):
    """e-SNLI's four files in the training layout: 30, 30, 15 and 15 real rows."""
    folder, url = server
    header, *lines = (
        real_file("esnli/train_format_sample_90.csv").read_bytes().splitlines(keepends=True)
    )
    parts = {
        "train_1": lines[:30],
        "train_2": lines[30:60],
        "dev": lines[60:75],
        "test": lines[75:],
    }
    checksums = {}
    for name, part in parts.items():
        (folder / f"esnli_{name}.csv").write_bytes(content := header + b"".join(part))
        checksums[name] = hashlib.sha256(content).hexdigest()
    monkeypatch.setattr(data, "ESNLI_SHA256", checksums)
    monkeypatch.setattr(data, "ESNLI_URL", url)
    monkeypatch.setenv("REFER_DATA", str(folder.parent / "data"))
    return folder


def test_esnli_from_download_to_table(publisher, flags, capsys):
    command = [*flags, "--dataset", "esnli", "--train-size", "1000", "--max-steps", "3"]
    train.main(command)
    out, err = capsys.readouterr()
    assert "esnli train: 60 rows" in out and "esnli, 15 test rows" in out
    assert "esnli_train_2.csv: 100%" in err
    assert (
        sorted(os.listdir("data/esnli")) == sorted(os.listdir(publisher))
        and len(log("runs/esnli")) == 3
    )
    shutil.rmtree(publisher)  # once is enough
    train.main(command)
    assert_same_run("runs/esnli", "runs/esnli-2")


@pytest.mark.parametrize(
    ("harm", "cause"), [(os.remove, "404"), (lambda path: os.truncate(path, 999), "checksum")]
)
def test_a_failed_download_says_what_to_do(publisher, flags, harm, cause):
    harm(publisher / "esnli_train_2.csv")
    message = refusal([*flags, "--dataset", "esnli", "--data-dir", "mine"])
    for part in (
        f"{data.ESNLI_URL}/esnli_train_2.csv",
        cause,
        "mine/esnli/esnli_train_2.csv",
        "esnli-small",
    ):
        assert part in message
    assert os.listdir("mine/esnli") == ["esnli_train_1.csv"] and not Path("runs").exists()


def test_a_download_that_is_cut_off_goes_on_from_where_it_was(server, tmp_path, monkeypatch):
    content = os.urandom(3000)
    asked = []

    def get(self):
        asked.append(self.headers["Range"])
        start = int((asked[-1] or "bytes=0-").removeprefix("bytes=").rstrip("-"))
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(content) - start))
        self.end_headers()
        self.wfile.write(content[start : start + 1000])

    monkeypatch.setattr(http.server.SimpleHTTPRequestHandler, "do_GET", get)
    monkeypatch.setattr("huggingface_hub.constants.DOWNLOAD_CHUNK_SIZE", 100)
    path = fetch(server[1], tmp_path / "file", hashlib.sha256(content).hexdigest())
    assert path.read_bytes() == content
    assert asked == [None, "bytes=1000-", "bytes=2000-"]


def test_a_cached_model_is_not_asked_for_the_files_that_it_lacks(tmp_path, monkeypatch):
    for name in ("refs/main", ".no_exist/abc/model.safetensors", "snapshots/abc/pytorch_model.bin"):
        path = tmp_path / "models--some--model" / name
        path.parent.mkdir(parents=True)
        path.write_text("abc")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub, "hf_hub_download", download := Mock())
    assert hub.find("some/model", "model.safetensors", "pytorch_model.bin") == path
    download.assert_not_called()


def test_a_mirrors_plain_404_means_that_a_model_lacks_the_file(server, tmp_path, monkeypatch):
    """huggingface.co says so in a header of its own, which a mirror may leave out."""

    def download(name, filename, real=hub.hf_hub_download):
        if filename == "vocab.txt":
            return filename
        return real(name, filename, endpoint=server[1], cache_dir=tmp_path / "cache")

    monkeypatch.setattr(hub, "hf_hub_download", download)
    assert hub.find("some/model", "tokenizer.json", "vocab.txt") == Path("vocab.txt")


def test_a_failed_model_download_swaps_nothing(server, tmp_path):
    env = os.environ | {"HF_ENDPOINT": server[1], "HF_HUB_CACHE": str(tmp_path / "cache")}
    command = [sys.executable, ROOT / "train.py", "--preset", "paper"]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (
        done.returncode == 1 and "Traceback" not in done.stderr and not (tmp_path / "runs").exists()
    )
    assert "google/bigbird-roberta-base" in done.stderr.splitlines()[-1]
