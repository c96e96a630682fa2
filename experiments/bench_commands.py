"""`bench.py commands`, `rows` and `flat`: the commands as users type them, start-up included.

commands: each method on one pair, on 1,000 MNLI pairs, and on 20 pairs whose premise is a whole
    film review.
    PtE and EtP are measure.py's runs, since what they write sets their speed; the others train for
    a few steps.
rows: start-up and memory on a file of e-SNLI's size, and the cost of a row at two sizes ten times
    apart.
flat: whole commands on as many rows as esnli-small, and on ten times that. The encoder is one thin,
    random layer:
    its work is the same for every batch, and would hide any growth in the rest.
"""

import csv
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from transformers import BertConfig, BertModel

import data
from baselines import METHODS
from explain import Explainer
from pretrained import hub
from settings import Settings
from timing import seconds

ROOT, PAIR = (
    Path(__file__).parent.parent,
    ("A dog runs along the beach with a stick.", "An animal is outside."),
)


def timed(script: str, *argv: object) -> tuple[float, float]:
    """A command's seconds, and its peak memory in MiB."""
    start, command = (
        time.perf_counter(),
        [sys.executable, script if script == "-c" else ROOT / script, *map(str, argv)],
    )
    with tempfile.TemporaryFile() as errors:
        _, status, usage = os.wait4(
            subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors).pid, 0
        )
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
        out.writerow(
            [
                "gold_label",
                "Sentence1",
                "Sentence2",
                "Explanation_1",
                "Sentence1_marked_1",
                "Sentence2_marked_1",
            ]
        )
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
            if not method.startswith(
                ("refer-", "unirex-", "sgt")
            ):  # once trained, these run as refer or plain does
                row["explain.py, 1,000 short"] = timed("explain.py", run, "--file", short)[0]
                many = partial(Explainer(run, dtype="auto").many, [e.texts for e in pairs])
                row["Python, 1,000 short, dtype auto"] = round(seconds(many, settings), 2)
                row["explain.py, 20 long"] = timed("explain.py", run, "--file", long)[0]
                row["score.py, 1,000 short"] = timed("score.py", run, "--dataset", short)[0]
            print(f"{method:12}", figures.setdefault(method, row), flush=True)
    return figures


def rows(settings: Settings) -> dict[str, Any]:
    examples, figures = data.load_dataset("esnli-small").train, {}
    with tempfile.TemporaryDirectory() as name:
        folder, flags = (
            Path(name),
            "--preset laptop --train-size 999999 --eval-size 8 --max-steps".split(),
        )
        for n, steps in ((100, 1), (549_367, 1), (8940, 20), (89_400, 20)):
            file, run = write(folder / f"{n}.csv", examples, n), folder / str(n)
            figures[f"train {n}, {steps} steps"] = timed(
                "train.py", "--dataset", file, "--out", run, *flags, steps
            )
        for n in (1, 1000, 10_000):
            file = write(folder / "a.csv", examples, n)
            figures[f"explain {n}"] = timed(
                "explain.py", run, "--file", file, "--dtype", "auto", "--json"
            )
            figures[f"score {n}"] = timed("score.py", run, "--dataset", file)
    return show(figures)


def flat(settings: Settings) -> dict[str, Any]:
    examples, figures = data.load_dataset("esnli-small").train, {}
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
            file, run = write(folder / f"{n}.csv", examples, n), folder / str(n)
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
