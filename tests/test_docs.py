"""What the docs tell people to type works."""

import re
import shlex
import shutil

import pytest

import baselines
import data
import explain
import runs
import score
import train
from conftest import ROOT, log, results, train_quickly

PAGES = {path.name: path.read_text("utf-8") for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}


class Reached(Exception):
    pass


@pytest.mark.parametrize("command", [train, explain, score])
def test_the_commands_parse(monkeypatch, tmp_path, command):
    pattern = rf"(?:python|torchrun.*) {command.__name__}\.py([^#`\n]*)"
    lines = {line for page in PAGES.values() for line in re.findall(pattern, page) if "--help" not in line}
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    monkeypatch.chdir(tmp_path)
    for name in ("train.train", "runs.load", "runs.describe"):
        monkeypatch.setattr(name, lambda *_: (_ for _ in ()).throw(Reached))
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


def test_adding_a_method_and_a_data_set(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(baselines.METHODS, "agreeing", None)  # so that both are removed afterwards
    monkeypatch.setitem(data.DATASETS, "moods", None)
    run_python("baselines.md")
    run_python("data.md")
    folder = train_quickly(tmp_path, tiny, "moods", "--method", "agreeing")
    assert log(folder)[0]["extra"] > 0 and runs.load(folder).labels == ("bad", "good")


def test_the_example_file_trains(tiny, tmp_path):
    assert results(train_quickly(tmp_path, tiny, str(ROOT / "docs/example.csv")))["test"]["rows"] == 1
