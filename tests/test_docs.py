"""What the docs tell people to type works."""

import ast
import graphlib
import importlib
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import baselines
import data
import explain
import runs
import score
import train
import walkthrough
from aimle import ESTIMATORS
from conftest import ROOT, SOURCE, copy_source, log, results, train_quickly
from explain import Explainer

PAGES = {
    path.name: path.read_text("utf-8") for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
}


class Reached(Exception):
    pass


@pytest.mark.parametrize("command", [train, explain, score])
def test_the_commands_parse(monkeypatch, tmp_path, command):
    pattern = rf"(?:python|torchrun.*) {command.__name__}\.py([^#`\n]*)"
    pages = [
        page for name, page in PAGES.items() if name != "forking.md"
    ]  # its commands are run below
    lines = {line for page in pages for line in re.findall(pattern, page) if "--help" not in line}
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    (tmp_path / "runs/esnli-small").mkdir(parents=True)  # to resume
    (tmp_path / "reviews.csv").touch()  # stands for the reader's own file
    monkeypatch.chdir(tmp_path)
    for name in ("train.train", "runs.load", "runs.describe"):
        monkeypatch.setattr(name, lambda *_, **__: (_ for _ in ()).throw(Reached))
    for line in lines:
        with pytest.raises(Reached):
            command.main(shlex.split(line))
    assert len(lines) > 2


def run_python(page):
    (code,) = re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL)
    exec(code, {})


@pytest.mark.parametrize("page", ["README.md", "explaining.md"])
def test_the_python_examples(nli_run, tmp_path, monkeypatch, capsys, page):
    shutil.copytree(nli_run, tmp_path / "runs/esnli-small")
    monkeypatch.chdir(tmp_path)
    run_python(page)
    assert capsys.readouterr().out.startswith(data.NLI_LABELS)


def test_adding_a_method(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(baselines.METHODS, "agreeing", None)  # so that it is removed afterwards
    run_python("baselines.md")
    folder = train_quickly(
        tmp_path, tiny, "toy", "--method", "agreeing", "--max-steps", "2", "--eval-size", "4"
    )
    assert log(folder)[0]["extra"] > 0 and runs.load(folder).model.settings.method == "agreeing"


def fork(number, folder, encoder, *flags):
    """Apply one of forking.md's diffs to a copy of the source, and run the command below it."""
    pattern = r"```diff\n--- (\S+)\n(.*?)```\s+python (train\.py.*?)\n"
    name, diff, command = re.findall(pattern, PAGES["forking.md"], re.DOTALL)[number]
    old, new = (
        "".join(line[1:] for line in diff.splitlines(True) if line[0] != sign) for sign in "+-"
    )
    copy_source(folder)
    source = (folder / name).read_text("utf-8")
    assert source.count(old) == 1
    (folder / name).write_text(source.replace(old, new), "utf-8")
    quick = f"--preset laptop --dtype float32 --lr 1e-2 --out run --encoder {encoder}"
    subprocess.run(
        [sys.executable, *command.split(), *quick.split(), *flags], cwd=folder, check=True
    )
    return folder / "run"


def explain_in(fork, *argv):
    command = [sys.executable, "explain.py", "run", *argv, "--json"]
    out = subprocess.run(command, cwd=fork, check=True, capture_output=True).stdout
    return list(map(json.loads, out.splitlines()))


def test_forking_a_selector(tiny, keywords, tmp_path):
    test = results(fork(0, tmp_path, tiny, "--dataset", keywords, "--epochs", "4"))["test"]
    assert test["by_k"]["20"]["token_f1"] > 0.6  # the planted word, in a span of two
    for record in explain_in(tmp_path, "--file", keywords, "--eval-size", "20", "--k", "40"):
        (span,) = record["rationale"]
        scores = [word["score"] for word in record["words"]]
        chosen = [word["score"] for word in record["words"] if word["selected"]]
        assert len(span.split()) == 4
        assert sum(chosen) == pytest.approx(np.convolve(scores, np.ones(4), "valid").max())


def test_forking_a_loss_term(tiny, keywords, tmp_path):
    """Nine rows in ten are good, and yet an empty input favours neither class."""
    header, *lines = Path(keywords).read_text().splitlines()
    good = [line for line in lines if ",good," in line]
    bad = [line for line in lines if ",bad," in line]
    (skewed := tmp_path / "skewed.csv").write_text("\n".join([header, *good, *bad[:20]]))
    flags = ["--dataset", skewed, "--epochs", "6", "--batch-size", "4", "--faithfulness", "0"]
    forked = fork(1, tmp_path, tiny, *flags)
    first = log(forked)[0]
    assert first["loss"] == pytest.approx(first["task"] + 2 * first["plaus"] + 0.5 * first["prior"])
    plain = train_quickly(tmp_path / "plain", tiny, *map(str, flags[1:]))
    with_term, without = (
        Explainer(run, k=100, label="good", explainer="loo")("tall baker").p_rest
        for run in (forked, plain)
    )
    assert abs(with_term - 0.5) < 0.1 and abs(without - 0.5) > 0.2


def test_forking_an_estimator(tiny, keywords, tmp_path):
    assert (
        results(fork(2, tmp_path, tiny, "--dataset", keywords, "--epochs", "8"))["test"]["auprc"]
        > 0.8
    )


def test_forking_a_data_set(tiny, tmp_path):
    found = results(fork(3, tmp_path, tiny, "--epochs", "9", "--batch-size", "16"))
    assert found["dataset"] == "moods" and found["test"]["auprc"] == 1


def test_the_walkthrough_follows_the_equations_of_its_page(nli_run, toy):
    found = walkthrough.follow(runs.load(nli_run, "cpu", "float32"), toy.test[0])
    x, r, rest = (found["passes"][name][-1] for name in ("x", "r", "rest"))
    assert found["terms"]["suff"] == pytest.approx(max(0, r - x + 0.1), abs=1e-6)
    assert found["terms"]["comp"] == pytest.approx(max(0, x - rest + 1), abs=1e-6)
    s, g, better, worse, gradient = (
        np.array(found["words"][key]) for key in ("s", "g", "better", "worse", "dL/ds")
    )
    step = found["aimle"]["beta"] * np.linalg.norm(s - s.mean()) / np.linalg.norm(g)
    assert step == pytest.approx(found["aimle"]["lambda"], rel=1e-4)
    assert gradient == pytest.approx((worse - better) / (2 * step), rel=1e-4)

    new = walkthrough.unguided(runs.load(nli_run, "cpu", "float32"))
    lesson = walkthrough.follow(new, toy.test[0])
    assert lesson["passes"]["x"] == found["passes"]["x"]
    assert lesson["terms"]["plaus"] == lesson["terms"]["effect"] == 0


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    """A link like [`delete`](../refer.py) must also name something that the file defines."""
    for text, target, anchor in re.findall(
        r"\[([^\]]*)\]\((?!http)([^)#]+)#?([^)]*)\)", PAGES[page]
    ):
        path = ROOT / ("." if page == "README.md" else "docs") / target
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
        if path.suffix == ".py" and not text.endswith(".py`"):
            assert re.search(
                rf"(def|class) {text.strip('`').split('.')[-1]}\b", path.read_text("utf-8")
            ), text


def test_imports_run_one_way():
    """Between the top level's files and the folders, each taken as a whole."""
    needs = {path.relative_to(ROOT).parts[0].removesuffix(".py"): set() for path in SOURCE}
    for path in SOURCE:
        part = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = {getattr(node, "module", alias.name).split(".")[0] for alias in node.names}
                needs[part] |= (names & needs.keys()) - {part}
    graphlib.TopologicalSorter(needs).prepare()  # raises on a cycle
    assert needs["aimle"] == needs["metrics"] == set()
    assert needs["refer"] == {"aimle", "model", "method", "formats"}
    commands = {"train", "score", "explain"}
    assert not any(needs[name] & commands for name in needs.keys() - commands)


@pytest.mark.parametrize("command", ["train", "score", "explain"])
@pytest.mark.parametrize(("flag", "code"), [("--help", 0), ("--datset", 2)])
def test_help_and_a_mistyped_flag_do_not_load_torch(command, flag, code):
    argv = [sys.executable, "-X", "importtime", ROOT / f"{command}.py", flag]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == code and "usage:" in done.stdout + done.stderr
    assert "argparse" in done.stderr and not re.search(r"\| +(torch|numpy)$", done.stderr, re.M)


def test_help_names_every_method_estimator_and_explainer(capsys):
    for command, names in (
        (train, [*baselines.METHODS, *ESTIMATORS]),
        (score, baselines.EXPLAINERS),
    ):
        with pytest.raises(SystemExit):
            command.main(["--help"])
        assert set(names) <= set(
            re.findall(r"[\w-]+", re.sub(r"-\n +", "-", capsys.readouterr().out))
        )


def test_the_names_that_the_docs_show_exist():
    modules = {path.stem for path in ROOT.glob("*.py")} | {path.parent.name for path in SOURCE}
    shown = {*re.findall(r"`(\w+)\.(\w+)[`(]", page) for page in PAGES.values()}
    shown = {(module, name) for module, name in shown if module in modules}
    suffixes = ("py", "pt", "csv", "json", "jsonl", "safetensors")
    shown = {pair for pair in shown if pair[1] not in suffixes}
    assert len(shown) > 5
    assert not [pair for pair in shown if not hasattr(importlib.import_module(pair[0]), pair[1])]


def test_the_example_file_trains(tiny, tmp_path):
    assert (
        results(train_quickly(tmp_path, tiny, str(ROOT / "docs/example.csv")))["test"]["rows"] == 1
    )
