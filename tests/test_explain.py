import json
import os
import pty
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest

import explain
from conftest import ROOT, refusal
from explain import Explainer

ODD = ["  Café\u00a0GPU don't 👩‍👩‍👧 [SEP]\n a<b <!-- *x* ", "naïve\t$5 \ud83d"]


def run(capsys, *argv):
    explain.main([str(word) for word in argv])
    return capsys.readouterr()


def records(capsys, *argv):
    return [json.loads(line) for line in run(capsys, *argv, "--json").out.splitlines()]


def test_each_of_the_users_words_gets_a_score(nli_run, capsys):
    (record,) = records(capsys, nli_run, *ODD, "--k", 50)
    assert record["label"] == max(record["probabilities"], key=record["probabilities"].get)
    assert sum(record["probabilities"].values()) == pytest.approx(1)
    words = record["words"]
    assert [(w["segment"], w["text"]) for w in words] == [
        (i, w) for i, text in enumerate(ODD) for w in text.split()
    ]
    assert all(ODD[w["segment"]][w["start"] : w["end"]] == w["text"] for w in words)
    assert set(words[0]) == {"text", "segment", "start", "end", "score", "selected", "effect"}
    assert [w["selected"] for w in sorted(words, key=lambda w: -w["score"])] == [True] * 6 + [
        False
    ] * 5


@pytest.mark.parametrize("explainer", [None, "ig", "gxi", "gate", "loo"])
def test_a_planted_word_is_found_at_its_own_index(keyword_run, explainer):
    result = Explainer(keyword_run, k=10, explainer=explainer)(
        "pilot xyzzy nurse baker farmer tall old sad busy quiet"
    )
    assert result.label == "bad" and [
        i for i, word in enumerate(result.words) if word.selected
    ] == [7]


def test_several_k_before_or_after_the_texts(nli_run, capsys):
    texts = ["a b c d e", "f g h i j"]
    out = run(capsys, nli_run, "--k", 10, 50, *texts).out
    assert out == run(capsys, nli_run, *texts, "--k", 50, 10).out and "\x1b" not in out
    assert re.fullmatch(
        r"\w+ \(p = 0\.\d\d\)\n  top 10% [^[]*\[\w\][^[]*\n  top 50% .* \| .*\n"
        r"(  against .*\n)?  check .*\n",
        out,
    )
    (record,) = records(capsys, nli_run, *texts, "--k", 10, 50)
    assert sorted(w["selected_at"] for w in record["words"]) == [[]] * 5 + [[10, 50]] + [[50]] * 4


def test_a_file_is_explained_in_order(nli_run, toy, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(explain, "CHUNK", 16)
    pairs = [e.texts for e in toy.test[:40]]
    (tmp_path / "a.csv").write_text(
        "premise,hypothesis,label\n" + "".join(f"{a},{b},-1\n" for a, b in pairs)
    )
    (tmp_path / "a.txt").write_text("".join(f"{a}\t{b}\n" for a, b in pairs))
    found, explainer = records(capsys, nli_run, "--file", tmp_path / "a.csv"), Explainer(nli_run)
    assert found == records(capsys, nli_run, "--file", tmp_path / "a.txt")
    for record, pair, batched in zip(found, pairs, explainer.many(pairs), strict=True):
        alone = explainer(*pair)
        assert record["texts"] == [*pair] and record["probabilities"] == pytest.approx(
            alone.probabilities, abs=1e-5
        )
        assert [w["selected"] for w in record["words"]] == [w.selected for w in alone.words]
        assert batched.texts == pair and batched.label == alone.label


def test_one_command_shows_the_human_highlight(nli_run, capsys):
    assert re.search(
        r"gold: \w+\)\n.*\n  gold .*\[\w+\].* \| .*\[\w+\]",
        run(capsys, nli_run, "--file", "toy", "--eval-size", 1).out,
    )


def test_a_long_text_is_truncated_with_a_notice(keyword_run, capsys):
    out, err = run(capsys, keyword_run, "happy " * 2000, "--json")
    scores = [word["score"] for word in json.loads(out)["words"]]
    assert len(scores) == 2000 and scores.index(None) == 126 and "truncated to 128 tokens" in err


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


def test_the_page_shows_text_as_text(keyword_run, tmp_path, capsys):
    nasty = ["a<b", "<!--", "<script>alert(1)</script>", "&amp;"]
    (tmp_path / "a.csv").write_text(
        f"text,label\n{' '.join(nasty)} *sad*,bad\ntall *happy* baker,good\ntall happy baker,bad\n"
    )
    run(capsys, keyword_run, "--file", tmp_path / "a.csv", "--html", tmp_path / "new/a.html")
    page = Page((tmp_path / "new/a.html").read_text("utf-8"))
    assert set(nasty) <= set(page.texts) and not any(
        tag == "script" or {"src", "href"} & {*a} for tag, a in page.tags
    )
    assert [a["class"] for tag, a in page.tags if tag == "article"] == [
        "refer",
        "refer",
        "refer wrong",
    ]
    assert sum("gold" in a.get("class", "") for _, a in page.tags if "title" in a) == 2
    assert set(nasty) <= set(Page(Explainer(keyword_run)(" ".join(nasty))._repr_html_()).texts)
    assert [
        tag for tag, _ in Page(Path(keyword_run, "examples.html").read_text("utf-8")).tags
    ].count("article") == 40


def test_text_cannot_steer_the_terminal(keyword_run, capsys):
    out = run(capsys, keyword_run, "a \x1b[2Jb \u202ec 👩‍👩‍👧", "--k", 100).out
    assert r"[a \x1b[2Jb \u202ec 👩‍👩‍👧]" in out


def test_a_moved_run_needs_no_cache_and_colours_a_terminal(keyword_run, tmp_path):
    moved, (screen, terminal) = shutil.copytree(keyword_run, tmp_path / "moved"), pty.openpty()
    slow = "{'huggingface_hub', 'transformers', 'torch._dynamo', 'sympy'}"
    code = f"import explain, sys; explain.main(); assert not {slow} & set(sys.modules)"
    env = {"HOME": str(tmp_path), "PYTHONPATH": str(ROOT)}
    subprocess.run(
        [sys.executable, "-c", code, moved, "so happy"], env=env, stdout=terminal, check=True
    )
    assert re.search(rb"\[\x1b\[[\d;]+mhappy\x1b\[0m\]", os.read(screen, 999))
    sparse = [ROOT / "tests/runs/format-1", "happy " * 800, "sad"]
    subprocess.run(
        [sys.executable, "-c", code, *sparse], env=env, stdout=subprocess.DEVNULL, check=True
    )


def test_mistakes_get_one_line(nli_run, tmp_path):
    (file := tmp_path / "a.csv").write_text("premise,hypothesis\na,b\nc,\n")
    for argv, message in [
        ([nli_run], "either the texts"),
        ([nli_run, "one"], "has 1 text, but the run reads 2 texts"),
        ([nli_run, "a", " "], "not a text"),
        ([nli_run, "a", "b", "--k", 0], "--k must be from 1 to 100"),
        ([nli_run, "a", "b", "--steps", 9], "--steps is for --explainer ig"),
        ([nli_run, "a", "b", "--explainer", "gold"], "needs *marked* words"),
        ([nli_run, "a", "b", "--say", nli_run], "--say needs one of --method pte"),
        ([nli_run, "--file", file, "--html", file], "choose another name"),
        ([nli_run, "a", "b", "--html", Path(nli_run, "model.pt")], "choose another name"),
        ([nli_run, "--file", tmp_path / "b.csv"], "b.csv is no file"),
        ([tmp_path, "a", "b"], "is not a run"),
    ]:
        assert message in refusal(argv, explain)


def test_a_format_1_run_explains():
    assert len(Explainer(ROOT / "tests/runs/format-1")("the baker", "was sad").words) == 4
