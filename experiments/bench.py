"""Time nanoREFER beside the same job on transformers, in one run. Results go to
experiments/results/bench/.

python experiments/bench.py step        # a training step on e-SNLI (bench_step.py)
python experiments/bench.py long        # BigBird-base at 1,024 and 4,096 tokens (bench_long.py)
python experiments/bench.py explain     # beside shap, lime and captum (bench_explain.py)
python experiments/bench.py generate    # T5's greedy decoding (bench_generate.py)
python experiments/bench.py commands    # every command and method, alone (bench_commands.py)
python experiments/bench.py rows        # large files (bench_commands.py)
python experiments/bench.py busy        # training beside a busy process (bench_commands.py)
python experiments/bench.py flat        # the cost of a row as files grow (bench_commands.py)
"""

import argparse
from pathlib import Path

import clone  # noqa: F401

import bench_commands
import bench_explain
import bench_generate
import bench_long
import bench_step
from record import record
from settings import DTYPES, Settings, resolve
from timing import matrix_peak

BENCHMARKS = {
    "step": bench_step.bench,
    "long": bench_long.bench,
    "explain": bench_explain.bench,
    "generate": bench_generate.bench,
    "commands": bench_commands.commands,
    "rows": bench_commands.rows,
    "busy": bench_commands.busy,
    "flat": bench_commands.flat,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmark", nargs="?", choices=list(BENCHMARKS), help="default: all")
    parser.add_argument("--encoder", default=Settings.encoder, help="for step")
    parser.add_argument("--preset", default="laptop", help="for step: gpu has a larger batch")
    parser.add_argument("--compile", action="store_true", help="for step")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dtype", default="auto", choices=DTYPES)
    given = vars(parser.parse_args())
    chosen = given.pop("benchmark")
    settings = resolve(dataset="esnli", **given)
    peak = matrix_peak(settings) / 1e9
    print(f"{settings.device} in {settings.dtype}: matrix products peak at {peak:.0f} GFLOP/s")
    for name in [chosen] if chosen else BENCHMARKS:
        figures = BENCHMARKS[name](settings)
        parts = [
            name,
            Path(figures.get("encoder", "")).name,
            settings.device.partition(":")[0],
            settings.dtype,
        ]
        parts += ["compiled"] * settings.compile
        record(
            "bench/" + "-".join(filter(None, parts)),
            settings.device,
            {"peak_gflops": peak} | figures,
        )


if __name__ == "__main__":
    main()
