"""`bench.py commands`, `rows`, `busy` and `flat`: whole commands, start-up included.

commands: each method on one pair, on 1,000 MNLI pairs, and on 20 pairs whose premise is a whole
    film review. PtE and EtP are measure.py's runs, since what they write sets their speed; the
    others train for a few steps.
rows: the time and memory to the first step on files of e-SNLI's size and a tenth of it (Linux
    only), and the other two commands on 1,000 rows, with measure.py's esnli-short run.
busy: a training step beside another busy process.
flat: whole commands on as many rows as esnli-small, and on ten times that. The encoder is one thin,
    random layer: its work is the same for every batch, and would hide any growth in the rest.
"""

import csv
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import cycle, islice, product
from pathlib import Path
from typing import Any

from transformers import BertConfig, BertModel

import data
import hardware
import runs
from baselines import METHODS
from bench_step import ESNLI_ROWS
from explain import Explainer
from pretrained import hub
from record import scored
from settings import Settings
from timing import matrix_floor, seconds
from train import Trainer

ROOT = Path(__file__).parent.parent
PAIR = "A dog runs along the beach with a stick.", "An animal is outside."
ESNLI_COLUMNS = "gold_label Sentence1 Sentence2 Explanation_1 Sentence1_marked_1 Sentence2_marked_1"


def timed(script: str, *argv: object) -> tuple[float, float]:
    """A command's seconds, and its peak memory in MiB."""
    start = time.perf_counter()
    command = [sys.executable, script if script == "-c" else ROOT / script, *map(str, argv)]
    with tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            errors.seek(0)
            sys.exit(errors.read().decode()[-2000:])
    return round(time.perf_counter() - start, 2), round(usage.ru_maxrss / 1024)


def write(path: Path, examples: Sequence[data.Example], rows: int) -> Path:
    """In e-SNLI's training layout.

    A number after each premise keeps repeated rows from sharing it.
    """
    with path.open("w", newline="", encoding="utf-8") as file:
        out = csv.writer(file)
        out.writerow(ESNLI_COLUMNS.split())
        for i, e in enumerate(islice(cycle(examples), rows)):
            marks = e.highlight or [bytes(len(text.split())) for text in e.texts]
            marked = [
                " ".join(f"*{w}*" if m else w for w, m in zip(t.split(), ms, strict=True))
                for t, ms in zip(e.texts, marks, strict=True)
            ]
            turn = f" {i // len(examples)}" * (rows > len(examples))
            out.writerow(
                [
                    data.NLI_LABELS[e.label],
                    e.texts[0] + turn,
                    e.texts[1],
                    "".join(e.explanations[:1]),
                    marked[0] + turn,
                    marked[1],
                ]
            )
    return path


def commands(settings: Settings) -> dict[str, Any]:
    figures: dict[str, Any] = {
        "import torch": min(timed("-c", "import torch")[0] for _ in range(3))
    }
    print(f"import torch: {figures['import torch']} s")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        pairs = data.sample(data.load_dataset("mnli").test, 1000, 0)
        short = write(folder / "short.csv", pairs, 1000)
        reviews = [
            data.Example((e.texts[0], "The film is good."), 0)
            for e in data.load_dataset("movies").test
        ]
        long = write(folder / "long.csv", reviews, 20)
        for method in [name for name in METHODS if name != "judge"]:
            flags = (
                "--dataset esnli-small --preset laptop --max-steps 12 --eval-size 8 --method"
            ).split()
            run = (
                Path(f"runs/measure/esnli-small-{method}")
                if METHODS[method].writes
                else folder / method
            )
            if not METHODS[method].writes:
                timed("train.py", *flags, method, "--out", run)
            speed = json.loads((run / "metrics.json").read_text())["train"]["examples_per_second"]
            row = {"train, examples/s": round(speed, 1)}
            row["explain.py, one"] = min(timed("explain.py", run, *PAIR)[0] for _ in range(2))
            one = partial(Explainer(run), *PAIR)
            row["Python, one"] = round(min(seconds(one, settings) for _ in range(5)), 3)
            # Once trained, these run as refer or plain does.
            if not method.startswith(("refer-", "unirex-", "sgt")):
                row["explain.py, 1,000 short"] = timed("explain.py", run, "--file", short)[0]
                many = partial(Explainer(run, dtype="auto").many, [e.texts for e in pairs])
                row["Python, 1,000 short, dtype auto"] = round(seconds(many, settings), 2)
                row["explain.py, 20 long"] = timed("explain.py", run, "--file", long)[0]
                row["score.py, 1,000 short"] = timed("score.py", run, "--dataset", short)[0]
            print(f"{method:12}", figures.setdefault(method, row), flush=True)
    return figures


def rows(settings: Settings) -> dict[str, Any]:
    dataset = data.load_dataset("esnli-small")
    figures = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "esnli").mkdir()
        for part in ("dev", "test"):
            write(folder / f"esnli/esnli_{part}.csv", dataset.test, 9824)
        for n in (ESNLI_ROWS // 10, ESNLI_ROWS):
            for part, size in (("train_1", n // 2), ("train_2", n - n // 2)):
                write(folder / f"esnli/esnli_{part}.csv", dataset.train, size)
            flags = f"--dataset esnli --preset laptop --data-dir {folder}".split()
            sampled = [*flags, "--out", folder / f"{n}"]
            figures[f"start on {n}"] = until_first_step(*sampled)
            figures[f"resume on {n}"] = until_first_step(*sampled, "--resume")
            whole = [*flags, "--out", folder / f"all-{n}", "--train-size", n]
            figures[f"start on all of {n}"] = until_first_step(*whole)

        run = Path("runs/measure/esnli-short")
        for rows, examples in (("e-SNLI", dataset.test), ("MNLI", data.load_dataset("mnli").test)):
            file = write(folder / "a.csv", data.sample(examples, 1000, 0), 1000)
            figures[f"explain 1,000 {rows}"] = timed("explain.py", run, "--file", file, "--json")
            figures[f"score 1,000 {rows}"] = timed("score.py", run, "--dataset", file)
        floor = matrix_floor(partial(scored, [str(run), "--dataset", str(file)]), settings)
    print(f"  the matrix products of that last command, at the peak: {floor:.1f} s")
    return show(figures) | {"score_floor_seconds": floor}


def until_first_step(*argv: object) -> tuple[float, float]:
    """train.py's seconds and peak MiB when its loop begins. It is then stopped, and saves."""
    start = time.perf_counter()
    command = [sys.executable, str(ROOT / "train.py"), *map(str, argv)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        assert process.stderr
        seen = b""
        while b"training:" not in seen:  # the progress bar
            seen += process.stderr.read(1) or sys.exit(seen.decode())
        took = time.perf_counter() - start
        status = Path(f"/proc/{process.pid}/status").read_text()
        time.sleep(2)
        process.terminate()
        process.communicate()
    return round(took, 2), round(int(status.split("VmHWM:")[1].split()[0]) / 1024)


def busy(settings: Settings) -> dict[str, Any]:
    """Seconds a step, within one run whose neighbour comes and goes."""
    dataset = data.load_dataset("esnli-small")
    run = runs.new(settings, dataset.labels)
    batch = run.encode(data.sample(dataset.train, 1000, 0), "train")
    batch = sorted(batch, key=lambda row: row.size)[484:516]  # of the median length
    step = partial(Trainer(run.model.train()).step, batch, 2e-5)
    times: dict[str, list[float]] = defaultdict(list)
    for _, crowded in product(range(3), (False, True)):
        program = "while True: pass" if crowded else ""
        with subprocess.Popen([sys.executable, "-c", program]) as neighbour:
            for i in range(1, 8):
                times["beside a busy process" if crowded else "alone"] += [seconds(step, settings)]
                hardware.upkeep(i)
            neighbour.kill()
    figures = {name: statistics.median(each) for name, each in times.items()}
    print(figures)
    return {"seconds_a_step": figures}


def flat(settings: Settings) -> dict[str, Any]:
    examples = data.load_dataset("esnli-small").train
    figures = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sizes = {
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
        }
        BertModel(BertConfig.from_dict(sizes)).save_pretrained(folder)
        shutil.copy(hub.find(Settings.encoder, "tokenizer.json"), folder)
        flags = (
            f"--preset laptop --encoder {folder} --train-size 999999 "
            "--eval-size 8 --epochs 1 --dtype float32"
        )
        for n in (100, 8940, 89_400):
            file = write(folder / f"{n}.csv", examples, n)
            run = folder / str(n)
            figures[f"train {n}"] = timed(
                "train.py", "--dataset", file, "--out", run, *flags.split()
            )
            figures[f"explain {n}"] = timed("explain.py", run, "--file", file, "--json")
            figures[f"score {n}"] = timed("score.py", run, "--dataset", file, "--dtype", "float32")
    return show(figures)


def show(figures: dict[str, tuple[float, float]]) -> dict[str, Any]:
    for job, (took, mib) in figures.items():
        print(f"  {job:24} {took:6.1f} s {mib:6} MiB")
    return {"seconds_and_mib": figures}
