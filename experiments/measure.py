"""The runs behind docs/results.md. Each is a train.py or score.py command; its figures go to
experiments/results/.

python experiments/measure.py esnli-small
python experiments/measure.py 'no-highlights/*'

Finished runs are kept under runs/measure/ and not trained again.
"""

import argparse
import fnmatch
import json
from dataclasses import asdict
from pathlib import Path

import clone  # noqa: F401

import extra_data  # noqa: F401
import runs
import train
from record import record, scored
from settings import resolve

TOY = "--epochs 4"  # one epoch, the default, is enough only with highlights
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
UNGUIDED = "--plausibility 0 --effect 0"
COMMANDS = {
    "toy": "--dtype float32",
    "esnli-small": "--dataset esnli-small",
    "esnli-small-effect-0": "--dataset esnli-small --effect 0",
    "esnli-short": "--dataset esnli-small --epochs 1 --eval-size 1000",  # for the docs' examples
    "esnli-small-pte": "--dataset esnli-small --method pte",
    "esnli-small-etp": "--dataset esnli-small --method etp",
    "sst2-fitted": f"--dataset sst-texts --classifier {SST2} --eval-size 500",
    "cose": "--dataset cose --effect 0",
    "movies": "--dataset movies",
    "movies-512": "--dataset movies --max-length 512 --effect 0",
}
for method in "refer refer-paper unirex-dlm unirex-slm sgt fresh a2r plain".split():
    COMMANDS[f"methods/toy-{method}"] = f"{TOY} --method {method}"
for method in ("sgt", "fresh", "a2r"):
    COMMANDS[f"methods/toy-{method}-p"] = f"{TOY} --method {method} --plausibility 1"
for estimator in ("imle", "ste"):
    COMMANDS[f"no-highlights/toy-{estimator}-0"] = f"{TOY} {UNGUIDED} --estimator {estimator}"
for seed in range(3):
    # Then only the gradient through top-k can teach the extractor anything.
    for estimator in ("aimle", "none"):
        COMMANDS[f"no-highlights/toy-{estimator}-{seed}"] = (
            f"{TOY} {UNGUIDED} --estimator {estimator} --seed {seed}"
        )

SCORES = {  # score.py commands, on a run above
    "scores/audit": "esnli-small --audit --eval-size 2000",
    "scores/mnli": "esnli-small-effect-0 --dataset mnli --eval-size 3000",
    "scores/hans": "esnli-small-effect-0 --dataset hans --eval-size 3000",
    "scores/cad": "esnli-small-effect-0 --dataset cad",
}
for explainer in ("own", "loo", "gate"):
    flag = "" if explainer == "own" else f" --explainer {explainer}"
    SCORES[f"scores/explainer-{explainer}"] = f"esnli-small --eval-size 1000{flag}"
ELSEWHERE = "sst2-fitted --dataset movie-sentences --eval-size 200"
SCORES["scores/elsewhere-own"] = ELSEWHERE
SCORES["scores/elsewhere-loo"] = f"{ELSEWHERE} --explainer loo"
SCORES["scores/elsewhere-shap"] = f"{ELSEWHERE} --explainer shap --steps 150"


def measure(name: str) -> None:
    if name in SCORES:
        run, *flags = SCORES[name].split()
        figures = scored([f"runs/measure/{run}", *flags])
        record(
            name,
            resolve().device,
            {"command": f"score.py runs/measure/{SCORES[name]}", "test": figures},
        )
    else:
        out = Path("runs/measure", name)
        command = f"{COMMANDS[name]} --preset laptop"
        out.mkdir(parents=True, exist_ok=True)
        train.main([*command.split(), "--out", str(out), "--resume"])
        settings = runs.describe(out)[0]
        results = json.loads((out / runs.METRICS).read_text())
        described = {"command": f"train.py {command}", "settings": asdict(settings)}
        record(name, settings.device, described | results)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "patterns", nargs="+", help="of these names: " + ", ".join(COMMANDS | SCORES)
    )
    for pattern in parser.parse_args().patterns:
        if not (names := fnmatch.filter(COMMANDS | SCORES, pattern)):
            parser.error(f"nothing is called {pattern}")
        for name in names:
            measure(name)


if __name__ == "__main__":
    main()
