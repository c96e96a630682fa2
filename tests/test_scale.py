"""Several processes, GPUs, and whatever can go wrong in a long run."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounter

import explain
import runs
import train
import training
from baselines import METHODS
from conftest import ROOT, assert_same_run, log, refusal, results, rows_of, train_quickly
from formats import collate

# Two processes ---------------------------------------------------------------------------------

WORKER = """
import json, sys, torch, pte, train
from hardware import ranks
pte.LONGEST = 4
step = train.Trainer.step

def checked(trainer, *given):
    found = step(trainer, *given)
    mine = torch.cat([x.flatten() for x in trainer.model.state_dict().values()])
    assert torch.equal(*map(torch.tensor, ranks.gather([mine.numpy()])))
    return found

train.Trainer.step = checked
with ranks.joined():
    for folder, given in json.loads(sys.argv[1]).items():
        train.train(train.runs.configure(**given), train.Path(folder))
"""


def torchrun(*argv, cwd):
    command = [
        sys.executable,
        *"-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc_per_node 2".split(),
    ]
    env = os.environ | {
        "PYTHONPATH": str(ROOT),
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
    }
    done = subprocess.run(
        [*command, *map(str, argv)], cwd=cwd, env=env, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def test_two_processes_train_every_method_as_one_model(tiny, tiny_t5, keyword_folder, tmp_path):
    """After each step, the workers assert that their weights and AIMLE's state are equal."""
    base = dict(preset="laptop", device="cpu", dtype="float32", encoder=tiny, lr=1e-2)
    # 33 rows leave one rank with nothing in the last step; the small budget gives the two unequal
    # numbers of parts.
    short = base | dict(train_size=33, batch_size=16, batch_tokens=100, epochs=1, eval_size=7)
    jobs = {
        m: short | {"method": m, "encoder": tiny_t5 if METHODS[m].writes else tiny} for m in METHODS
    }
    jobs["plain"] |= {"dropout": 0.0, "lr": 1e-3}
    jobs["sgt+p"] = short | {"method": "sgt", "plausibility": 1.0}
    jobs["learns"] = base | {"dataset": keyword_folder, "epochs": 6, "plausibility": 0.0}
    (tmp_path / "worker.py").write_text(WORKER)
    out = torchrun("worker.py", json.dumps(jobs), cwd=tmp_path)
    assert out.count("trained in") == len(jobs)
    assert (
        results(tmp_path / "learns")["test"]["accuracy"] > 0.9
        and results(tmp_path / "learns")["test"]["auprc"] > 0.9
    )

    train.train(runs.configure(**jobs["plain"]), tmp_path / "alone")
    two, one = (
        torch.load(tmp_path / name / "model.pt", weights_only=True) for name in ("plain", "alone")
    )
    for name in [
        name for name in one if not name.endswith("qkv.bias")
    ]:  # a key's bias has only rounding for a gradient
        torch.testing.assert_close(two[name], one[name], atol=1e-4, rtol=0)
    two, one = ([line["loss"] for line in log(tmp_path / name)] for name in ("plain", "alone"))
    assert two == pytest.approx(one, abs=1e-5)
    two, one = (results(tmp_path / name)["test"] for name in ("plain", "alone"))
    assert two["rows"] == 7 and two["by_k"]["50"] == pytest.approx(one["by_k"]["50"], abs=1e-4)


def test_the_torchrun_command(tiny, tmp_path):
    out = torchrun(
        ROOT / "train.py", "--encoder", tiny, "--max-steps", 2, "--eval-size", 1, cwd=tmp_path
    )
    assert os.listdir(tmp_path / "runs") == ["toy"] and out.count("1 test rows") == 1


# GPUs ------------------------------------------------------------------------------------------


def on_meta(run):
    """A device that holds no numbers, so any code that would wait for a GPU's result fails."""
    run.model.to("meta").train().settings = replace(run.model.settings, device="meta")
    return run.model


UNTAUGHT = [name for name in METHODS if not METHODS[name].has_teacher]  # a teacher reads numbers


@pytest.mark.parametrize("method", UNTAUGHT)
def test_a_loss_and_its_gradient_wait_for_the_device_only_for_a_cuts_width(
    make_run, tiny, tiny_t5, method, monkeypatch
):
    monkeypatch.setattr(
        torch, "autocast", lambda *_, **__: nullcontext()
    )  # it does not know this device
    monkeypatch.setattr(torch.Tensor, "__int__", lambda width: 5)
    run = make_run(method=method, encoder=tiny_t5 if METHODS[method].writes else tiny)
    for stage in on_meta(run).stages:
        run.model.stage = stage
        run.model.loss(collate(rows_of(run), "meta"))["loss"].backward()
        assert any(p.grad is not None for p in run.model.get_submodule(stage).parameters())


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor")  # the compiler's own
def test_compiling_stops_after_the_first_steps_and_changes_nothing(make_run, toy, monkeypatch):
    counter, compile = CompileCounter(), torch.nn.Module.compile
    monkeypatch.setattr(
        torch.nn.Module,
        "compile",
        lambda module, **given: compile(module, backend=counter, **given),
    )
    compiled, eager = (
        make_run(compile=flag, dropout=0.0, plausibility=1.0) for flag in (True, False)
    )
    trainers, counts = [train.Trainer(run.model.eval()) for run in (compiled, eager)], []
    for size in range(5, 13):
        rows = rows_of(
            eager,
            [
                replace(e, texts=(e.texts[0] + " again" * size, e.texts[1]), highlight=None)
                for e in toy.train[:size]
            ],
        )
        records = []
        for trainer in trainers:
            torch.manual_seed(size)  # the same random cuts
            records.append(trainer.step(rows, 1e-4))
        assert records[0] == pytest.approx(records[1], abs=1e-4)
        counts.append(counter.frame_count)
    assert 0 < counts[1] == counts[-1] <= 8


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("method", UNTAUGHT)
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_cuda_step_waits_only_for_widths_and_its_loss(
    make_run, tiny, tiny_t5, method, monkeypatch
):
    run = make_run(
        method=method,
        device="cuda",
        dtype="auto",
        encoder=tiny_t5 if METHODS[method].writes else tiny,
    )
    run.model.stage = list(run.model.stages)[-1]
    trainer = train.Trainer(run.model.train())
    trainer.step(rows_of(run), 1e-4)
    monkeypatch.setattr(torch.Tensor, "__int__", lambda width: 5)
    torch.cuda.set_sync_debug_mode("warn")
    with pytest.warns(UserWarning, match="synchroniz") as warnings:
        trainer.step(rows_of(run), 1e-4)
    torch.cuda.set_sync_debug_mode("default")
    assert len(warnings) == 1


def test_mps_is_picked_where_there_is_no_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch, "zeros", lambda *_, **__: torch.ones(1))
    settings = runs.configure()
    assert (settings.device, settings.dtype, settings.preset) == ("mps", "float32", "laptop")


# Faults ----------------------------------------------------------------------------------------


class Killed(BaseException):
    pass


@pytest.mark.parametrize("method", ["refer", "fresh"])
@pytest.mark.parametrize("after", [False, True])
def test_a_kill_at_any_write_leaves_a_run_that_resumes(tiny, tmp_path, monkeypatch, method, after):
    flags = [
        "--method",
        method,
        *"--train-size 8 --batch-size 4 --epochs 2 --eval-size 4 --resume".split(),
    ]
    writes, real = [], Path.replace
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", lambda *paths: writes.append(real(*paths)))
        whole = train_quickly(tmp_path / "whole", tiny, "toy", *flags)
    assert len(writes) >= 7
    for n in range(len(writes)):
        left = iter(range(n))

        def dying(partial, path, left=left):
            if (last := next(left, None) is None) and not after:
                partial.rename(partial.with_name(f"{path.name}.1.partial"))  # as kill -9 leaves it
                raise Killed
            real(partial, path)
            if last:
                raise Killed

        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(Path, "replace", dying)
            train_quickly(tmp_path / str(n), tiny, "toy", *flags)
        assert_same_run(whole, train_quickly(tmp_path / str(n), tiny, "toy", *flags))


def test_a_full_disk_is_named_and_the_run_resumes(tiny, tmp_path):
    flags = (
        f"--preset laptop --encoder {tiny} --max-steps 4 --save-every "
        "2 --eval-size 4 --resume --out"
    ).split()
    for name in ("whole", "full"):
        (tmp_path / name).mkdir()
    train.main([*flags, str(tmp_path / "whole")])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        message = refusal([*flags, tmp_path / "full"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "checkpoint.pt: cannot be written" in message and "--resume" in message
    train.main([*flags, str(tmp_path / "full")])
    assert_same_run(tmp_path / "whole", tmp_path / "full")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_saves_and_says_how_to_go_on(tiny, tmp_path, monkeypatch, capsys, number):
    flags = ["--max-steps", "6", "--eval-size", "4", "--resume"]
    whole, real, calls = (
        train_quickly(tmp_path / "whole", tiny, "toy", *flags),
        train.Trainer.step,
        iter(range(9)),
    )
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(
            train.Trainer,
            "step",
            lambda *a: (next(calls) == 2 and signal.raise_signal(number)) or real(*a),
        )
        train_quickly(tmp_path / "stopped", tiny, "toy", *flags)
    assert f"--out {tmp_path / 'stopped'} --resume" in capsys.readouterr().err
    assert_same_run(whole, train_quickly(tmp_path / "stopped", tiny, "toy", *flags))
    assert results(tmp_path / "stopped")["train"]["resumed_from_step"] == 3


def test_a_second_job_cannot_enter_a_folder(tiny, tmp_path, monkeypatch):
    flags, messages = (
        f"--preset laptop --encoder {tiny} --max-steps 2 --eval-size 4 --resume --out".split(),
        [],
    )
    for name in ("whole", "a"):
        (tmp_path / name).mkdir()
    train.main([*flags, str(tmp_path / "whole")])
    validate = training.validate
    monkeypatch.setattr(
        training,
        "validate",
        lambda *a: messages.append(refusal([*flags, tmp_path / "a"])) or validate(*a),
    )
    train.main([*flags, str(tmp_path / "a")])
    assert "in use by another train.py" in messages[0]
    assert_same_run(tmp_path / "whole", tmp_path / "a")


def test_weights_that_are_not_finite_never_replace_a_checkpoint(tiny, tmp_path, monkeypatch):
    real, calls = train.Trainer.step, iter(range(9))

    def step(trainer, *given):
        found = real(trainer, *given)
        if next(calls) == 2:  # as a finite loss with an infinite gradient would leave them
            trainer.model.task.head.bias.data.fill_(torch.nan)
        return found

    monkeypatch.setattr(train.Trainer, "step", step)
    assert "not finite at step 3" in refusal(
        ["--preset", "laptop", "--encoder", tiny, "--save-every", 1, "--out", tmp_path]
    )
    saved = torch.load(tmp_path / "checkpoint.pt", weights_only=True)
    assert saved["progress"]["step"] == 2 and all(
        x.isfinite().all() for x in saved["model"].values()
    )


def test_damaged_weights_are_named(keyword_run, tmp_path):
    with (Path(shutil.copytree(keyword_run, tmp_path / "run")) / "model.pt").open("r+b") as file:
        file.seek(50_000)
        file.write(b"\xff" * 16)
    assert "model.pt: cannot be read" in refusal([tmp_path / "run", "a text"], explain)


def test_a_schedulers_signal_to_every_process_saves(tiny, tmp_path):
    """Each worker gets it twice: from the scheduler, and from torchrun."""
    script = """
import signal, train
step = train.Trainer.step
send = signal.raise_signal
train.Trainer.step = lambda *given: send(15) or send(15) or step(*given)
try:
    train.main()
except SystemExit as stop:
    assert stop.code == 130
"""
    (tmp_path / "worker.py").write_text(script)
    torchrun("worker.py", "--encoder", tiny, cwd=tmp_path)
    assert (
        torch.load(tmp_path / "runs/toy/checkpoint.pt", weights_only=True)["progress"]["step"] == 1
    )
