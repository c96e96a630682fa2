"""Users' own files."""

import csv
import gzip
import io
import json
import random
import tarfile
import zipfile
from collections import Counter

import pytest

import data
import formats
from conftest import real_file
from files import UserError, unpacked
from formats import NLI_LABELS, Example, highlights

ROWS = [
    ['a *"great"* film, 5 * 3', "Good"],
    ["*so very* dull; f*** it", "bad"],
    ["Café  at noon | late", "Good"],
]
CLEAN = [
    Example(('a "great" film, 5 * 3',), 1, (b"\0\1\0\0\0\0",)),
    Example(("so very dull; f*** it",), 0, (b"\1\1\0\0\0",)),
    Example(("Café  at noon | late",), 1),
]


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def as_jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(content.encode()) if path.suffix == ".gz" else content.encode())
    return path


TABLE = [["text", "label"], *ROWS]
SAVED_AS = {
    "a.csv": as_csv(TABLE),
    "A.CSV.gz": as_csv(TABLE),
    "semicolons.csv": "\ufeff" + as_csv(TABLE, delimiter=";", lineterminator="\r\n"),
    "old-mac.csv": as_csv(TABLE, lineterminator="\r"),
    "spreadsheet.tsv": as_csv(TABLE, delimiter="\t"),
    "script.tsv": "".join("\t".join(row) + "\n" for row in TABLE),
    "titled.csv": as_csv(
        [["Reviews: text, label"], [], [" Text ", "LABEL"], ROWS[0], ["", ""], *ROWS[1:]]
    ),
    "twice.csv": as_csv([*TABLE[:2], TABLE[0], *TABLE[2:]]),
    "case.csv": as_csv(TABLE).replace("bad", " BAD "),
    "aliases.csv": as_csv(
        [["", "gold_label", "sentence"], *([i, *row[::-1]] for i, row in enumerate(ROWS))]
    ),
    "a.jsonl": as_jsonl({"text": text, "label": label} for text, label in ROWS),
    "loose.jsonl.gz": "\ufeff\r\n"
    + as_jsonl({"Label": label, "Text": text} for text, label in ROWS).replace("\n", "\r\n\n"),
    "list.json": json.dumps([{"text": text, "label": label} for text, label in ROWS], indent=2),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_a_resaved_file_reads_as_the_clean_one(tmp_path, name):
    assert formats.read_file(write(tmp_path / name, SAVED_AS[name]), ("bad", "Good")) == CLEAN


@pytest.mark.parametrize("seed", range(3))
def test_whatever_a_csv_writer_writes_is_read_back(tmp_path, seed):
    rng = random.Random(seed)
    for _ in range(100):
        texts = ["".join(rng.choices('ab ,;|\t"\n', k=rng.randint(0, 6))) + "x" for _ in range(4)]
        dialect = {
            "delimiter": rng.choice(",;\t|"),
            "quoting": rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
        }
        path = write(
            tmp_path / "a.csv",
            as_csv([["label", "text"], *(["y", text] for text in texts)], **dialect),
        )
        assert [e.texts[0] for e in formats.read_file(path, ["y"])] == texts


def test_a_scripts_stray_quotes_swallow_no_rows(tmp_path):
    texts = ['"it opens', "plain", 'it closes"', '"Whole"']
    path = write(tmp_path / "a.tsv", "text\tlabel\n" + "".join(f"{text}\ty\n" for text in texts))
    assert [e.texts[0] for e in formats.read_file(path, ["y"])] == texts


@pytest.mark.parametrize(
    ("marked", "text", "marks"),
    [
        ("*w1* w2 *w3,*", "w1 w2 w3,", "101"),
        ("it was (*great*), *very good*!", "it was (great), very good!", "00111"),
        ("*f**** off", "f*** off", "10"),
        *(
            (text, text, "0" * len(text.split()))
            for text in ("5 * 3 * 2", "f*** s***", "2*3*4", "**bold** *note", "***")
        ),
    ],
)
def test_marks_and_stray_stars(marked, text, marks):
    assert highlights.strip_marks(marked) == (text, bytes(map(int, marks)))


def labelled(tmp_path, labels):
    path = write(
        tmp_path / "a.csv",
        as_csv([["text", "label"], *([f"t{i}", label] for i, label in enumerate(labels))]),
    )
    dataset = data.load_dataset(str(path))
    return dataset.labels, Counter(
        dataset.labels[e.label] for e in dataset.train + dataset.val + dataset.test
    )


@pytest.mark.parametrize(
    ("labels", "counts"),
    [
        (["b", "A", "a.", "ａ", "-", "-1", ""], {"a": 3, "b": 1}),
        (["1.0", "0", "1", "-1.0"] + ["0"] * 30, {"-1": 1, "0": 31, "1": 2}),
        (["-1", "1", "1"], {"-1": 1, "1": 2}),
        (["-1", "0", "1"], {"-1": 1, "0": 1, "1": 1}),
        (["-", "+", "+"], {"+": 2, "-": 1}),
        (["Neutral", "contradiction", "entailment"], dict.fromkeys(NLI_LABELS, 1)),
    ],
)
def test_any_label_set(tmp_path, labels, counts):
    assert labelled(tmp_path, labels) == (tuple(counts), counts)


def test_hugging_faces_numbers_are_for_nli_runs_alone(tmp_path, capsys):
    path = write(
        tmp_path / "a.jsonl",
        as_jsonl({"premise": "a", "hypothesis": "b", "label": n} for n in (2, -1, 0, "-")),
    )
    assert [e.label for e in formats.read_file(path, NLI_LABELS)] == [2, 0]
    notices = capsys.readouterr().err
    assert (
        "0, 1, 2 as entailment, neutral, contradiction" in notices and "skipped 2 rows" in notices
    )
    with pytest.raises(UserError, match="a.jsonl, line 1: label '2' is none of x, y, z"):
        formats.read_file(path, ("x", "y", "z"))


def test_one_file_is_split_by_first_text(tmp_path):
    rows = [[f"premise {i // 3}", f"hypothesis {i}", "xy"[i % 2]] for i in range(300)]
    path = str(write(tmp_path / "a.csv", as_csv([["premise", "hypothesis", "label"], *rows])))
    first = data.load_dataset(path)
    assert (len(first.train), len(first.val), len(first.test)) == (240, 30, 30)
    assert (
        sum(len({e.texts[0] for e in split}) for split in (first.train, first.val, first.test))
        == 100
    )


def test_a_file_that_grows_or_is_sorted_anew_is_not_tested_on_its_training_rows(tmp_path):
    rows = [[f"text {i}", "xy"[i % 2]] for i in range(1200)]
    before, after = (
        data.load_dataset(str(write(tmp_path / "a.csv", as_csv([TABLE[0], *r]))))
        for r in (rows[:1000], rows[::-1])
    )
    assert not {*before.train} & {*after.test}


def test_a_title_is_not_taken_for_a_lone_column(tmp_path):
    path = write(tmp_path / "a.csv", "Review,\nid,text\n7,fine\n")
    assert [e.texts for e in formats.read_file(path, ["y"], labelled=False)] == [("fine",)]


def test_unlabelled_rows_do_not_swell_the_held_out_splits(tmp_path):
    path = write(
        tmp_path / "a.csv",
        as_csv([TABLE[0], *([f"t{i}", "xy"[i % 2] * (i < 100)] for i in range(900))]),
    )
    assert len(data.load_dataset(str(path)).train) == 80


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        (
            'text\tlabel\tnote\t\n"it opens\ty\tb\nplain\ty\nit closes"\ty\tc\n',
            ['"it opens', "plain", 'it closes"'],
        ),
        (
            'text\nwell, yes\nQuestion; who wrote it\n"a, b"\n',
            ["well, yes", "Question; who wrote it", "a, b"],
        ),
        ("\ufefftext,label\na,y\n\ufefftext,label\nb,y\n", ["a", "b"]),
        ("text,label\ncount(*) and max(*),y\n", ["count(*) and max(*)"]),
    ],
)
def test_no_row_is_lost_or_invented(tmp_path, content, texts):
    assert [
        e.texts[0] for e in formats.read_file(write(tmp_path / "a.csv", content), ["y"], False)
    ] == texts


def test_a_training_files_columns_and_numbers_are_announced(tmp_path, capsys):
    rows = [
        ["premise", "hypothesis", "category", "label"],
        *([f"p{i}", "h", "news", i % 3] for i in range(9)),
    ]
    assert data.load_dataset(str(write(tmp_path / "a.csv", as_csv(rows)))).labels == NLI_LABELS
    notices = capsys.readouterr().err
    assert (
        "reading the columns premise, hypothesis, label" in notices
        and "0, 1, 2 as entailment" in notices
    )


def test_a_folder_keeps_its_splits(tmp_path):
    write(tmp_path / "Train.tsv", "text\tlabel\na\tGood\nb\tbad\nc\tGood\n")
    write(tmp_path / "test.jsonl.gz", SAVED_AS["a.jsonl"])
    dataset = data.load_dataset(str(tmp_path))
    assert (
        dataset.test == CLEAN == data.load_test(str(tmp_path), dataset.labels)
        and len(dataset.val) == 1
    )
    write(tmp_path / "dev.csv", "text,label\nfine,good\nnew,ugly\n")
    with pytest.raises(UserError, match="dev.csv, line 3: label 'ugly'"):
        data.load_dataset(str(tmp_path))
    write(tmp_path / "val.csv", "")
    with pytest.raises(UserError, match="val could be dev.csv or val.csv"):
        data.load_dataset(str(tmp_path))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "words,label\na,b\n", "a.csv: no header with a label column and text"),
        ("a.csv", "text,label\na,x\nb,x\nc,x\n", "a.csv: has 1 different labels"),
        ("a.csv", "text,label\na,x\na,y\n", "a.csv: too few different texts"),
        ("a.csv", "text,label\nwell, yes,x\n", "a.csv, line 2: 3 cells under a header of 2"),
        (
            "a.jsonl",
            '{"text": "a", "label": 1}\n{"text": "a", "lab',
            "a.jsonl, line 2: cannot be read",
        ),
        (
            "a.jsonl",
            '{"text": "a", "label": 1}\n{"label": 1}',
            "a.jsonl, line 2: this row does not have",
        ),
        ("a.jsonl", '{"text": [1], "label": 1}', "a.jsonl, line 1: .*text is not text"),
        (
            "a.jsonl",
            '{"text": "a", "label": 1}\n{"text1": "a", "text2": "b", "label": 2}',
            "line 2: 2 texts, but",
        ),
    ],
)
def test_bad_input_is_named(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        data.load_dataset(str(write(tmp_path / name, content)))


def eraser_folder(folder, end=2):
    for name, text in {"1_premise": "a b\nc", "1_hypothesis": "d e"}.items():
        write(folder / "docs" / name, text)
    spans = [[{"docid": "1_hypothesis", "start_token": 1, "end_token": end}]]
    row = {
        "annotation_id": "1",
        "classification": "neutral",
        "evidences": spans,
        "query": "What holds?",
        "docids": None,
    }
    return write(folder / "test.jsonl", as_jsonl([row, row | {"evidences": []}])).parent


def test_an_eraser_folder(tmp_path):
    first, second = data.load_test(str(eraser_folder(tmp_path)), NLI_LABELS)
    assert first == Example(
        ("a b\nc", "d e"), 1, (b"\0\0\0", b"\0\1"), ids=("1", "1_premise", "1_hypothesis")
    )
    assert (
        second.texts == first.texts and second.highlight is None
    )  # with no evidence it keeps its text
    with pytest.raises(UserError, match="test.jsonl, line 1: .*words 1 to 9 of 2"):
        data.load_test(str(eraser_folder(tmp_path, end=9)), NLI_LABELS)


def test_an_archive_cannot_write_outside_its_folder(tmp_path):
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        archive.add(write(tmp_path / "x", "x"), "../escaped")
    with (
        pytest.raises(UserError, match="a.tar.gz: cannot be read"),
        unpacked(tmp_path / "a.tar.gz", "data"),
    ):
        pass


# The named data sets ---------------------------------------------------------------------------


def test_mnli_is_the_same_in_every_form(tmp_path):
    named = data.load_test("mnli", NLI_LABELS, str(real_file("mnli").parent))
    tsv = data.load_test(str(real_file("mnli/dev_matched_mccoy.tsv.gz")), NLI_LABELS)
    rows = [
        {"sentence1": e.texts[0], "sentence2": e.texts[1], "gold_label": NLI_LABELS[e.label]}
        for e in named
    ]
    (tmp_path / "mnli").mkdir()
    with zipfile.ZipFile(tmp_path / "mnli/multinli_1.0.zip", "w") as archive:
        archive.writestr(
            "multinli_1.0/multinli_1.0_dev_matched.jsonl",
            as_jsonl([*rows, rows[0] | {"gold_label": "-"}]),
        )
    forms = [[([t.split() for t in e.texts], e.label) for e in form] for form in (named, tsv)]
    assert len(named) == 9815 and forms[0] == forms[1]
    assert [e.texts for e in data.load_test("mnli", NLI_LABELS, str(tmp_path))] == [
        e.texts for e in named
    ]


def test_cose(capsys):
    dataset = data.load_dataset("cose", str(real_file("cose").parent))
    assert (len(dataset.train), len(dataset.val), len(dataset.test)) == (8752, 1086, 1079)
    assert dataset.labels == tuple("ABCDE") and {len(e.choices) for e in dataset.train} == {5}
    assert 0.32 < sum(all(e.highlight[0]) for e in dataset.val) / 1086 < 0.41
    said = [text.lower() for e in dataset.train for text in e.explanations]
    assert len(said) > 7000 and "rivers flow trough valleys." not in said
    assert "duplicate explanations" in capsys.readouterr().err


def test_hans_in_both_layouts():
    hans = data.load_test("hans", NLI_LABELS, str(real_file("hans").parent))
    assert set(Counter((e.subset, e.label) for e in hans).values()) == {5000} and {
        e.label for e in hans
    } == {0, 3}
    assert (
        len(data.load_test(str(real_file("hans/official_format_sample_30.txt")), NLI_LABELS)) == 30
    )


def test_an_original_stays_with_its_edits():
    cad = data.load_test("cad", NLI_LABELS, str(real_file("cad").parent))
    assert len(cad) == 2000 and 'saying "Politie" on' in " ".join(e.texts[0] for e in cad)
    originals = {e.family: e for e in cad[:400]}
    assert (
        sum(
            e.texts[e.subset == "revised_premise"]
            == originals[e.family].texts[e.subset == "revised_premise"]
            for e in cad[400:]
        )
        > 1550
    )
    assert list(Counter(e.family for e in data.sample(cad, 52, 0)).values()) == [5] * 10
