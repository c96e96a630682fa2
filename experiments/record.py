"""Write an experiment's figures to experiments/results/, with what is needed to trace them."""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch

import score
from files import write_json

RESULTS = Path(__file__).parent / "results"


def git(*arguments: str) -> str:
    return subprocess.run(
        ["git", *arguments], cwd=RESULTS.parent, capture_output=True, text=True
    ).stdout.strip()


# Read at the start, while the files are those that were imported.
COMMIT = git("describe", "--always", "--dirty")


def scored(argv: list[str]) -> dict[str, Any]:
    """The figures of a score.py command."""
    with tempfile.TemporaryDirectory() as folder:
        score.main([*argv, "--out", f"{folder}/figures.json"])
        return json.loads(Path(folder, "figures.json").read_text())


def brief(figures: dict[str, Any]) -> dict[str, Any]:
    """To four decimals, and without the figures for the right and the wrong answers apart."""
    kept = {key: value for key, value in figures.items() if key not in ("right", "wrong")}
    return json.loads(json.dumps(kept), parse_float=lambda number: round(float(number), 4))


def record(name: str, device: str, figures: dict[str, Any]) -> None:
    # CPUs that go by one name can differ several times in speed.
    vectors = torch.backends.cpu.get_cpu_capability()
    cpu = (
        f"{torch.cpu.get_capabilities()['cpu_name']} with {vectors}, "
        f"{torch.get_num_threads()} threads"
    )
    hardware = torch.cuda.get_device_name(device) if device.startswith("cuda") else cpu
    path = RESULTS / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    write_json(path, {"commit": COMMIT, "hardware": hardware, "torch": torch.__version__} | figures)
