"""A user's own data gives the right answer by default."""

import json
import os
import random
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import data
import explain
import runs
import score
import scoring
import train
import training
from aimle import AIMLE, LARGEST_BETA
from conftest import refusal, results, rows_of, train_quickly
from explain import Explainer
from files import UserError
from formats import Example, Rules, collate, encode, read_file
from pretrained import load_tokenizer
from scoring.predictions import Prediction, Ranking
from test_formats import as_csv, as_jsonl, write

SHORT = ("--max-steps", "1")


def reviews(n=60, labels=("bad", "good"), start=0):
    words = ("sad", "happy", "hot", "cold")
    return [
        [f"pilot {i} was {words[i % len(labels)]}", labels[i % len(labels)]]
        for i in range(start, start + n)
    ]


def table(path, rows, header=("text", "label")):
    return str(write(path, as_csv([header, *rows])))


def everything(dataset):
    return dataset.train + dataset.val + dataset.test


def marked_words(example):
    marks = b"".join(example.highlight or ())
    words = [word[0] for text in example.words for word in text]
    return [word for word, mark in zip(words, marks, strict=bool(marks)) if mark]


def scored(tmp_path, *argv):
    score.main([*map(str, argv), "--dtype", "float32", "--out", str(tmp_path / "figures.json")])
    return json.loads((tmp_path / "figures.json").read_text())


def explained(capsys, *argv):
    capsys.readouterr()
    explain.main([*map(str, argv), "--json"])
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


# Highlights ---------------------------------------------------------------------------------------


@pytest.mark.parametrize(("starred", "highlighted"), [(2, 0), (30, 0), (31, 31)])
def test_stars_are_highlights_only_where_most_rows_have_them(
    tmp_path, capsys, starred, highlighted
):
    rows = [
        [text + " *really*" * (i < starred), label] for i, (text, label) in enumerate(reviews())
    ]
    examples = read_file(Path(table(tmp_path / "a.csv", rows)), ("bad", "good"))
    assert sum(bool(e.highlight) for e in examples) == highlighted
    assert ([e.texts[0] for e in examples] == [text for text, _ in rows]) == (not highlighted)
    assert ("text_marked" in capsys.readouterr().err) == (not highlighted)


def test_a_marked_column_may_have_few_highlights(tmp_path):
    rows = [["a *b* c", "*a* *b* c", "x"], *([f"t{i}", "", "x"] for i in range(9))]
    path = Path(table(tmp_path / "a.csv", rows, ["text", "text_marked", "label"]))
    assert [marked_words(e) for e in read_file(path, ["x"])] == [["a"]] + [[]] * 9


@pytest.mark.parametrize(("highlighted", "counts"), [(2, False), (25, True)])
def test_a_handful_of_highlights_do_not_choose_the_weights(make_run, toy, highlighted, counts):
    run = make_run(faithfulness=0.0)
    examples = toy.val[:highlighted] + [Example(e.texts, e.label) for e in toy.val[highlighted:]]
    found = training.validate(run.model, rows_of(run, examples))
    assert found["highlighted_rows"] == highlighted
    assert found["score"] == found["accuracy"] + counts * found["auprc"]
    line = next(
        x for x in scoring.table("", "", found, [50]).splitlines() if "human highlight" in x
    )
    assert line.split()[-1] == str(highlighted)


TEXT = "the soup was not nice, not at all"


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("selected_text", "not nice,", ["not", "nice,"]),
        ("selected_text", "as  not ni", ["was", "not", "nice,"]),  # it cuts two words
        ("selected_text", "SOUP", ["soup"]),
        ("selected_text", "at", ["at"]),
        ("highlights", ["soup", "at all"], ["soup", "at", "all"]),
        ("highlight", "the *soup* was not nice, not at all", ["soup"]),
        (
            "spans",
            [{"start": 4, "end": 8, "label": "x"}, {"start": 18, "end": 19}],
            ["soup", "nice,"],
        ),
        ("spans", [[4, 8, "x"], [30, 33]], ["soup", "all"]),
        ("spans", [[0, 1], [4, 8]], ["the", "soup"]),
        ("spans", [], []),
        ("rationale", [0, 1, 0, 0, 1, 0, 0, 0], ["soup", "nice,"]),
        ("rationale", list("01000000"), ["soup"]),
        ("rationale", "0 1 0 0 0 0 0 0", ["soup"]),
        ("rationale", "[0 1 0 0 0 0 0 0]", ["soup"]),
        ("rationales", [[1, 0, 0, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 0, 0, 1]], ["the", "all"]),
    ],
)
def test_highlights_as_tools_export_them(tmp_path, suffix, name, value, words):
    record = {"text": TEXT, name: value, "label": "x"}
    content = as_jsonl([record]) if suffix == "jsonl" else as_csv([record, record.values()])
    (example,) = read_file(write(tmp_path / f"a.{suffix}", content), ["x"])
    assert example.texts == (TEXT,) and marked_words(example) == words


@pytest.mark.parametrize("with_text", [False, True])
def test_a_mask_over_tokens(tmp_path, with_text):
    record = {"tokens": ["New York", "is", "n't", "hot"], "rationale": [1, 0, 1, 0], "label": "x"}
    record |= {"text": "New York isn't really hot"} if with_text else {}
    record["rationale"] += [0] * with_text
    record["tokens"][3:3] = ["really"] * with_text
    (example,) = read_file(write(tmp_path / "a.jsonl", as_jsonl([record])), ["x"])
    assert marked_words(example) == ["New", "York", "isn't" if with_text else "n't"]


@pytest.mark.parametrize("value", ["elsewhere", [1, 0], [[4, 99]], [{"from": 1}]])
def test_a_highlight_that_does_not_fit_is_counted_and_its_row_kept(tmp_path, capsys, value):
    records = [{"text": TEXT, "spans": each, "label": "x"} for each in ("soup", "soup", value)]
    examples = read_file(write(tmp_path / "a.jsonl", as_jsonl(records)), ["x"])
    assert [marked_words(e) for e in examples] == [["soup"], ["soup"], []]
    assert "kept 1 rows without their highlight" in capsys.readouterr().err


def test_highlight_columns_for_a_pair(tmp_path):
    record = {"a": "dogs run", "b": "cats sit", "both": [0, 1, 1, 0], "x": "dogs", "y": "sit"}
    path = write(tmp_path / "a.jsonl", as_jsonl([record | {"label": "x"}]))
    for columns, words in ((("both",), ["run", "cats"]), (("x", "y"), ["dogs", "sit"])):
        rules = Rules(text_column=("a", "b"), highlight_column=columns)
        assert marked_words(read_file(path, ["x"], rules=rules)[0]) == words


def test_reasons_in_prose_are_not_taken_for_highlights(tmp_path, capsys):
    rows = [
        [f"*so* {text}", label, "pilot" if i == 0 else "I liked it"]
        for i, (text, label) in enumerate(reviews(5))
    ]
    path = Path(table(tmp_path / "a.csv", rows, ["text", "label", "rationale"]))
    assert [marked_words(e) for e in read_file(path, ["bad", "good"])] == [["so"]] * 5
    assert "most of rationale is not in the texts" in capsys.readouterr().err


# Labels and splits --------------------------------------------------------------------------------


@pytest.mark.parametrize("labels", [("-1", "0", "+1"), ("-1", "0", "1", "2"), ("-1", "0")])
def test_no_class_of_a_scale_is_dropped(tmp_path, labels):
    dataset = data.load_dataset(table(tmp_path / "a.csv", reviews(labels=labels)))
    assert dataset.labels == labels and len(everything(dataset)) == 60


@pytest.mark.parametrize("listed", ["[0, 1]", "['a']", "a;b", "a, b", ["a", "b"]])
def test_a_list_of_labels_is_refused(tmp_path, listed):
    records = [{"text": f"t{i}", "label": label} for i, label in enumerate(["a", "b", listed])]
    with pytest.raises(UserError, match="line 3: .* a row has one label"):
        data.load_dataset(str(write(tmp_path / "a.jsonl", as_jsonl(records))))


@pytest.mark.parametrize("seed", range(20))
def test_splits_are_apart_and_hold_every_class(tmp_path, seed):
    rng = random.Random(seed)
    sizes = {"a": rng.randint(50, 300), "b": rng.randint(3, 40), "c": 3, "d": 1}
    rows = [[f"{label} {i}", label] for label, n in sizes.items() for i in range(n)]
    rows += [rng.choice(rows[:50])] * rng.choice([1, 4, 500])
    dataset = data.load_dataset(table(tmp_path / "a.csv", rows))
    splits = dataset.train, dataset.val, dataset.test
    assert sum(len({e.texts for e in split}) for split in splits) == sum(sizes.values())
    for split in splits[1:]:
        assert len(split) == len(set(split)) == pytest.approx(sum(sizes.values()) / 10, abs=2.5)
        assert {e.label for e in split} == {0, 1, 2}
    assert {e.label for e in dataset.train} == {0, 1, 2, 3}
    rng.shuffle(rows)
    assert set(data.load_dataset(table(tmp_path / "a.csv", rows)).test) == set(dataset.test)


def test_every_seed_has_the_same_test_rows(tiny, tmp_path):
    path = table(tmp_path / "a.csv", reviews())
    settings = [runs.configure(dataset=path, encoder=tiny, seed=seed) for seed in (0, 1)]
    first, second = (training.load(each, tmp_path / "run")[0] for each in settings)
    assert first == second


def test_a_folders_held_out_rows_are_never_training_rows(tmp_path, capsys):
    header = ["premise", "hypothesis", "label"]
    rows = [[f"p {i}", f"h {i}", "xy"[i % 2]] for i in range(30)]
    table(tmp_path / "train.csv", rows[:20], header)
    table(
        tmp_path / "my_test_set.csv",
        [["P  0", "h 0", "y"], ["h 1", "p 1", "y"], *rows[25:]],
        header,
    )
    table(tmp_path / "val.csv", rows[19:25], header)
    table(tmp_path / "extra.csv", rows, header)
    dataset = data.load_dataset(str(tmp_path))
    assert [e.texts[0] for e in dataset.val + dataset.test] == [row[0] for row in rows[20:]]
    notices = capsys.readouterr().err
    assert "left out 2 of 7 rows" in notices and "not reading extra.csv" in notices
    table(tmp_path / "train_2.csv", rows, header)
    with pytest.raises(UserError, match="train.csv or train_2.csv"):
        data.load_dataset(str(tmp_path))


def test_no_training_row_is_scored_after_the_file_is_edited(tiny, tmp_path, monkeypatch):
    path = table(tmp_path / "a.csv", reviews(100))
    before = data.load_dataset(path)
    run = train_quickly(tmp_path / "run", tiny, path, *SHORT)
    learnt = {e.texts for e in before.train + before.val}
    rows = [[e.texts[0].upper(), before.labels[e.label]] for e in before.train + before.val]
    table(tmp_path / "a.csv", rows + reviews(30, start=100))

    seen, test = [], scoring.test
    monkeypatch.setattr(scoring, "test", lambda m, rows, e: seen.extend(rows) or test(m, rows, e))
    assert 0 < scored(tmp_path, run)["rows"] < len(data.load_dataset(path).test)
    assert not {(row.example.texts[0].lower(),) for row in seen} & learnt
    assert scored(tmp_path, run, "--dataset", path)["rows"] == 10 + 30
    table(tmp_path / "a.csv", rows[:80])
    assert "none is left to score" in refusal([run], score)


def test_a_published_split_stays_whole_and_its_overlap_is_counted(
    tiny, toy, tmp_path, monkeypatch, capsys
):
    leaky = data.Dataset("toy", toy.labels, toy.train[:8], toy.val[:2], toy.train[5:12])
    monkeypatch.setitem(data.DATASETS, "toy", lambda _: leaky)
    run = train_quickly(tmp_path / "run", tiny, "toy", *SHORT)
    assert results(run)["test"]["rows"] == scored(tmp_path, run)["rows"] == 7
    assert capsys.readouterr().err.count("3 test rows repeat a training row") == 2


# Columns, and explaining a file -------------------------------------------------------------------


def test_own_columns_are_kept_with_the_run(tiny, tmp_path, capsys):
    header = ["Ticket", "complaint", "verdict", "why", "category", "text"]
    rows = [
        [f"T{i}", text, label, "was", "home", "junk"] for i, (text, label) in enumerate(reviews())
    ]
    path = table(tmp_path / "a.csv", rows, header)
    bare = table(tmp_path / "b.csv", [row[:3] for row in rows], header[:3])
    assert "it has ticket, complaint, verdict. Name yours with --text-column" in refusal(
        ["--dataset", bare, "--out", tmp_path / "x"]
    )
    assert "no header with verdcit" in refusal(
        ["--dataset", path, "--label-column", "verdcit", "--out", tmp_path / "x"]
    )
    flags = (
        "--text-column complaint --label-column verdict --id-column ticket --highlight-column why"
    )
    run = train_quickly(tmp_path / "run", tiny, path, *SHORT, *flags.split())
    assert (
        scored(tmp_path, run) == results(run)["test"]
        and results(run)["test"]["highlighted_rows"] == 6
    )
    first = explained(capsys, run, "--file", bare)[0]
    assert (first["id"], first["texts"], first["gold_label"]) == ("T0", [rows[0][1]], "bad")
    assert explained(capsys, run, "--file", path, "--text-column", "text")[0]["texts"] == ["junk"]
    usual = table(tmp_path / "c.csv", reviews(3, start=100))
    assert scored(tmp_path, run, "--dataset", usual)["rows"] == 3
    assert "no header with nothing" in refusal(
        [run, "--file", path, "--id-column", "nothing"], explain
    )


def test_the_run_decides_whether_a_query_is_read(tiny, tmp_path, capsys):
    header = ["text", "label", "choices"]
    for name, queries in (("same", ["why"] * 60), ("varied", ["why", "how"] * 30)):
        rows = [[*row, query] for row, query in zip(reviews(), queries, strict=True)]
        run = train_quickly(tmp_path / name, tiny, table(tmp_path / "a.csv", rows, header), *SHORT)
        for some in (rows[:1], rows[:3:2]):
            found = explained(capsys, run, "--file", table(tmp_path / "b.csv", some, header))
            assert ("choices" in found[0]) == (name == "varied")


def test_each_row_of_a_file_gets_one_record(keyword_run, tmp_path, capsys):
    texts = ["so happy", "so sad\nand cold", "text", "", 'he said "no", twice']
    path = table(tmp_path / "a.csv", [[text] for text in texts], ["text"])
    found = explained(capsys, keyword_run, "--file", path, "--html", tmp_path / "a.html")
    assert [record["id"] for record in found] == list("12345")
    assert [record.get("texts", [""])[0] for record in found] == texts
    assert found[3] == {"id": "4", "error": "its text is empty"}
    assert (tmp_path / "a.html").read_text().count("<article") == 5

    rows = [[f"r{i}", text, "kitchen"] for i, text in enumerate(texts)]
    again = explained(
        capsys, keyword_run, "--file", table(tmp_path / "b.csv", rows, ["id", "text", "category"])
    )
    assert again == [record | {"id": f"r{i}"} for i, record in enumerate(found)]


def test_no_output_replaces_a_file_that_it_did_not_write(keyword_run, keywords, tmp_path):
    link = tmp_path / "link.html"
    os.link(keywords, link)
    notes = write(tmp_path / "notes.jsonl", '{"annotation_id": "1", "evidences": []}\n')
    for path in (keywords, link, notes, Path(keyword_run, "checkpoint.pt"), tmp_path):
        assert "choose another name" in refusal([keyword_run, "a text", "--html", path], explain)
        for flag in ("--out", "--eraser"):
            assert "choose another name" in refusal([keyword_run, flag, path], score)
    for _ in range(2):  # its own earlier output may go
        explain.main([keyword_run, "a text", "--html", str(tmp_path / "a.html")])
        assert scored(tmp_path, keyword_run, "--eraser", tmp_path / "a.jsonl")["rows"] == 40


def test_resuming_a_folder_that_is_not_there_trains_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "no run to resume" in refusal(["--resume", "--out", "mistyped"])
    assert "no run to resume" in refusal(["--resume"]) and not os.listdir()


def test_many_reads_tables_by_their_columns(keyword_run):
    class Frame(dict):  # as much of a DataFrame as we use
        columns = property(list)

        def __iter__(self):
            return iter(self.keys())

    explainer = Explainer(keyword_run, k=np.int64(40))
    texts = ["so very happy", "so very sad"]
    expected = [result.words for result in explainer.many(np.array(texts))]
    assert sum(word.selected for word in expected[0]) == 1
    columns = {"id": [7, 8], "Text": texts, "category": ["x", float("nan")]}
    for form in (columns, Frame(columns), [{"id": 7, "text": texts[0]}, {"text": texts[1]}]):
        found = explainer.many(form)
        assert [result.words for result in found] == expected and found[0].id == "7"
    for bad in (None, float("nan"), " ", 3):
        with pytest.raises(UserError, match="item 1: is not a text"):
            explainer.many(["fine", bad])
    with pytest.raises(UserError, match="item 0: is not a text"):
        explainer.many([{"text": float("nan")}])
    with pytest.raises(UserError, match="has the columns body"):
        explainer.many([{"body": "so happy"}])


def test_a_spreadsheet_and_a_huge_text_are_named(keyword_run, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>" * 50)
    (tmp_path / "a.txt").write_text("café", "utf-16")
    for name in ("a.xlsx", "a.txt"):
        assert 'save it as "CSV UTF-8"' in refusal(
            [keyword_run, "--file", tmp_path / name], explain
        )
    path = write(tmp_path / "a.jsonl", as_jsonl([{"text": "a"}, {"text": "a" * 10**7}]))
    assert "line 2: cannot be read (text has over 1,000,000" in refusal(
        [keyword_run, "--file", path], explain
    )
    with pytest.raises(UserError, match="over 1,000,000 characters"):
        Explainer(keyword_run)("a" * 10**7)


# Words --------------------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("这个iPhone 15很好。", ["这", "个", "iPhone", "15", "很", "好", "。"]),
        ("たべか\u3099る", ["た", "べ", "か\u3099", "る"]),
        ("ดีมาก ok", ["ดี", "ม", "า", "ก", "ok"]),
        ("한국어 문장", ["한국어", "문장"]),
    ],
)
def test_in_a_script_without_spaces_a_word_is_a_character(keyword_run, text, words, capsys):
    result = Explainer(keyword_run)(text)
    assert [text[word.start : word.end] for word in result.words] == words
    assert 0 < sum(word.selected for word in result.words) < len(words)
    assert text in result.text().replace("[", "").replace("]", "")
    assert "bert-base-multilingual-cased" in capsys.readouterr().err


def test_highlights_in_a_script_without_spaces(tmp_path):
    forms = [{"text": "非常*好用*。"}, {"text_marked": "非常*好用*。"}, {"selected_text": "好用"}]
    forms += [
        {"rationale": [0, 0, 1, 1, 0]},
        {"tokens": ["非常", "好用", "。"], "rationale": [0, 1, 0]},
    ]
    for form in forms:
        path = write(tmp_path / "a.jsonl", as_jsonl([{"text": "非常好用。", "label": "x"} | form]))
        assert marked_words(read_file(path, ["x"])[0]) == ["好", "用"]


def test_a_checkpoints_added_token_is_one_piece(tiny, tmp_path):
    backend = tokenizers.Tokenizer.from_file(str(Path(tiny, "tokenizer.json")))
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    theirs.add_special_tokens({"sep_token": "[SEP]", "additional_special_tokens": ["[E1]"]})
    theirs.add_tokens(["covid"])
    theirs.save_pretrained(tmp_path)
    shutil.copy(Path(tiny, "config.json"), tmp_path)
    ours, text = load_tokenizer(str(tmp_path)), "the [E1]baker covid"
    assert (
        ours.ids(text) == theirs.encode(text, add_special_tokens=False) and len(ours.ids(text)) == 4
    )
    assert len(ours.ids("[SEP]")) > 1


# Figures ------------------------------------------------------------------------------------------


def test_gold_words_that_were_truncated_count_as_missed(make_run):
    run = make_run(shape=(1, 0))
    example = Example(("the " * 12,), 0, (b"\1\1\1" + bytes(6) + b"\1\1\1",))

    def figures(limit):
        row = encode(example, run.tokenizer, limit)
        ranking = Ranking(row.gold - np.arange(len(row.gold)) / 100 - 0.5, {50: row.gold}, {})
        return scoring.score(run.model, [Prediction(row, np.ones(3), {"own": ranking})])

    whole, cut = figures(128), figures(8)
    assert whole["token_f1"] == whole["auprc"] == whole["paper"]["auprc"] == whole["iou_f1"] == 1
    assert cut["token_f1"] == cut["iou_f1"] == pytest.approx(2 / 3)
    assert cut["auprc"] == 0.75 and cut["paper"]["auprc"] < 0.75 and cut["paper"]["token_f1"] < 1


@pytest.mark.parametrize("method", ["fresh", "a2r"])
@pytest.mark.parametrize("name", ["loo", "gxi", "ig"])
def test_an_explainer_selects_only_words_that_the_model_read(make_run, toy, method, name):
    run = make_run(method=method, k=(30,))
    explainers = scoring.pick_explainers(run.model) | scoring.pick_explainers(run.model, name, 2)
    for p in scoring.predict(run.model, rows_of(run, toy.test[:8]), explainers, [10, 50]):
        read = p.rankings["own"].selected[30]
        assert (p.rankings[name].selected[50] == read).all()
        assert p.rankings[name].selected[10].any() and read[p.rankings[name].selected[10]].all()


# Losses -------------------------------------------------------------------------------------------


@pytest.mark.parametrize("method", ["refer", "refer-paper"])
def test_only_the_paper_lets_faithfulness_pull_on_the_whole_inputs_loss(make_run, method):
    run = make_run(method=method, faithfulness=3.0)
    outputs = []
    run.model.task.register_forward_hook(lambda *call: outputs.append(call[2]))
    terms = run.model.eval().loss(collate(rows_of(run)))
    for term in ("suff", "comp"):
        terms[term] = terms[term] + 0 * outputs[0].sum()  # so that there is a gradient to take
        (pull,) = torch.autograd.grad(
            terms[term], outputs[0], retain_graph=True, materialize_grads=True
        )
        assert pull.any() == (method == "refer-paper")


@pytest.mark.parametrize("method", ["unirex-dlm", "unirex-slm", "refer-paper"])
def test_the_objective_as_printed_smooths_no_labels(method):
    assert runs.configure(method=method, dataset="esnli-small", preset="laptop").smoothing == 0


def test_a2rs_extractor_learns_as_fast_as_its_task_model(make_run):
    model = make_run(method="a2r").model
    groups = train.Trainer(model).optimizer.param_groups
    scale = {weight: group["scale"] for group in groups for weight in group["params"]}
    assert scale[model.extractor.head.weight] == scale[model.task.head.weight] == 1


@pytest.mark.parametrize(("g", "k", "beta"), [(0, 50, 0.5), (1, 5, LARGEST_BETA)])
def test_beta_does_not_grow_without_end(g, k, beta):
    aimle = AIMLE(beta_step=0.5)
    for _ in range(50):
        scores = torch.randn(4, 20, requires_grad=True)
        aimle(scores, scores.isfinite(), k).backward(g * torch.randn(4, 20))
    assert aimle.beta == beta


def test_a_fork_may_have_any_buffer(make_run):
    run = make_run()
    run.model.register_buffer("weights", torch.arange(3.0))
    assert "weights" not in train.Trainer(run.model.train()).step(rows_of(run), 1e-3)
    assert run.model.weights.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("written", "classes", "kept"),
    [
        (("0", "1", "NA"), ("0", "1"), 40),
        (("EU", "NA", "SA"), ("EU", "NA", "SA"), 60),
        (("-1", "1", "-1", "\N{MINUS SIGN}1"), ("-1", "1"), 60),
    ],
)
def test_a_missing_number_is_no_class_and_a_minus_is_a_minus(tmp_path, written, classes, kept):
    dataset = data.load_dataset(table(tmp_path / "a.csv", reviews(labels=written)))
    assert dataset.labels == classes and len(everything(dataset)) == kept


def test_a_lone_column_with_trailing_separators_keeps_a_row_like_its_header(tmp_path):
    path = write(tmp_path / "a.csv", "text,\nfine,\ntext,\n")
    assert [e.texts for e in read_file(path, ["x"], labelled=False)] == [("fine",), ("text",)]
