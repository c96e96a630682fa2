import csv
import gzip
import io
import json
import tarfile
from collections import Counter
from itertools import compress

import numpy as np
import pytest

import data
import formats
from conftest import esnli_file, real_file
from data import Example
from files import UserError
from formats import highlights

HEADER = [
    "pairID",
    "gold_label",
    "Sentence1",
    "Sentence2",
    "Sentence1_marked_1",
    "Sentence2_marked_1",
]
ROWS = [
    ["1", "neutral", "A dog  runs, fast.", 'It is "wet"', "A dog  runs, fast.", ' It is *"wet"*'],
    ["2", "entailment", "Café 5 * 3", "f*** it", "*Café* 5 * 3", "f*** *it*"],
]
CLEAN = [
    Example(("A dog  runs, fast.", 'It is "wet"'), 1, (b"\0\0\0\0", b"\0\0\1"), ids=("1",)),
    Example(("Café 5 * 3", "f*** it"), 0, (b"\1\0\0\0", b"\0\1"), ids=("2",)),
]


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def read(tmp_path, content, name="x.csv"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return formats.read_file(tmp_path / name, data.NLI_LABELS)


def test_marks():
    assert highlights.parse_marks("w1 w2 w3,", ["*w1* w2 *w3,*"]) == b"\1\0\1"
    assert (
        highlights.parse_marks("a b c", ["*a* b c", " a  b *c*", "*too* few"]) == b"\1\0\1"
    )  # the union
    assert (
        highlights.parse_marks("*a* b", ["*a* *b*"]) == b"\0\1"
    )  # the text's own stars mark nothing


SAVED_AS = {
    "clean": as_csv([HEADER, *ROWS]),
    "bom and crlf": "\ufeff" + as_csv([HEADER, *ROWS], lineterminator="\r\n"),
    "semicolons": as_csv([HEADER, *ROWS], delimiter=";"),
    "tabs": as_csv([HEADER, *ROWS], delimiter="\t"),
    "all quoted": as_csv([HEADER, *ROWS], quoting=csv.QUOTE_ALL),
    "letter case": as_csv([[h.upper() for h in HEADER], *ROWS]).replace("neutral", "Neutral"),
    "title and empty rows": as_csv(
        [["My data, v2"], [], HEADER, ROWS[0], [""] * 6, [], ROWS[1], []]
    ),
    "other column order": as_csv([row[::-1] for row in (HEADER, *ROWS)]),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_resaved_file_reads_as_the_clean_one(tmp_path, form):
    assert read(tmp_path, SAVED_AS[form]) == CLEAN
    assert read(tmp_path, gzip.compress(SAVED_AS[form].encode()), "x.csv.gz") == CLEAN


def test_incomplete_rows_are_counted_and_stop_nothing(tmp_path, capsys):
    more = [
        ["3", "-", "a", "b", "a", "b"],
        ["4", "neutral", "a", " ", "a", ""],
        ["5", "neutral", "a", "b", "", ""],
        ["6", "neutral", "a b", "c", "*a* and b", "*c*"],
    ]
    kept = [Example(("a", "b"), 1, ids=("5",)), Example(("a b", "c"), 1, ids=("6",))]
    assert read(tmp_path, as_csv([HEADER, *ROWS, *more])) == [*CLEAN, *kept]
    notices = capsys.readouterr().err
    assert (
        "skipped 2 rows" in notices
        and "line 4" in notices
        and "kept 2 rows with no usable highlight" in notices
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "x.csv: no header"),
        (as_csv([HEADER]), "x.csv: no row"),
        (as_csv([HEADER[:3], ROWS[0][:3]]), "x.csv: no header with a label column and text"),
        (
            as_csv([[*HEADER, "sentence1"], *ROWS]),
            "x.csv, line 1: two columns are called sentence1",
        ),
        (
            as_csv([["title"], HEADER, ROWS[0], ["2", "maybe", *"abab"]]),
            "x.csv, line 4: label 'maybe'",
        ),
        (as_csv([HEADER, ROWS[0], ROWS[1][:3]]), "x.csv, line 3: 3 cells under a header of 6"),
        (as_csv([HEADER, [*ROWS[0], "extra"]]), "x.csv, line 2: 7 cells"),
        (as_csv([HEADER]) + '1,neutral,"a,b,a,b\n2,neutral,a,b,a,b\n', "x.csv, line 2: .*quote"),
        (as_csv([HEADER, *ROWS]).encode("latin-1"), "x.csv: is not UTF-8 text"),
    ],
)
def test_bad_input_is_named(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, content)


def test_a_cut_archive_is_named(tmp_path):
    with pytest.raises(UserError, match=r"x.csv.gz: cannot be read"):
        read(tmp_path, gzip.compress(SAVED_AS["clean"].encode())[:-20], "x.csv.gz")


def test_esnli_small(capsys):
    dataset = data.load_dataset("esnli-small", str(esnli_file("esnli_dev.csv").parent.parent))
    assert capsys.readouterr().err == ""  # the checksums hold, and no row is dropped
    assert (len(dataset.train), len(dataset.val), len(dataset.test)) == (8940, 902, 9824)
    assert not {e.texts[0] for e in dataset.train} & {e.texts[0] for e in dataset.val}
    assert np.mean([np.mean(list(b"".join(e.highlight))) for e in dataset.test]) == pytest.approx(
        0.36, abs=0.01
    )


def test_the_training_files_layout():
    examples = formats.read_file(real_file("esnli/train_format_sample_90.csv"), data.NLI_LABELS)
    assert Counter(e.label for e in examples) == {0: 30, 1: 30, 2: 30}
    assert all(
        any(e.highlight[0]) == (e.label != 1) for e in examples
    )  # only neutral premises are unmarked


def test_toy_labels_follow_from_the_planted_words(toy):
    splits = [*toy.train, *toy.val, *toy.test]
    assert len({e.texts for e in splits}) == len(splits) and "synthetic" in toy.title
    for e in splits:
        a, b = (t.split()[marks.index(1)] for t, marks in zip(e.texts, e.highlight, strict=True))
        assert sum(b"".join(e.highlight)) == 2
        assert e.label == (0 if a == b else 2 if {a, b} in map(set, data.OPPOSITES) else 1)


def test_samples_follow_the_seed(toy):
    first, again, other = (data.sample(toy.train, 100, seed) for seed in (0, 0, 1))
    assert first == again != other and len(set(first)) == 100
    assert data.sample(toy.val, 10**6, 0) == toy.val


def test_movies():
    archive = real_file("movies/movies.tar.gz")
    dataset = data.load_dataset("movies", str(archive.parent.parent))
    assert (len(dataset.train), len(dataset.val), len(dataset.test)) == (1600, 200, 199)
    assert Counter(e.label for e in dataset.train) == {0: 800, 1: 800}
    assert sum(e.highlight is None for e in dataset.train) == 1
    with tarfile.open(
        archive
    ) as files:  # each evidence also holds its text, which the reader does not use
        rows = map(json.loads, files.extractfile("movies/val.jsonl"))
        for example, row in zip(dataset.val, rows, strict=True):
            marked = set(compress(example.texts[0].split(), example.highlight[0]))
            assert marked == {
                word
                for group in row["evidences"]
                for span in group
                for word in span["text"].split()
            }


def test_a_cut_movies_archive_is_named(tmp_path):
    (tmp_path / "movies").mkdir()
    (tmp_path / "movies/movies.tar.gz").write_bytes(
        real_file("movies/movies.tar.gz").read_bytes()[:500_000]
    )
    with pytest.raises(UserError, match="movies.tar.gz: cannot be read .* delete it"):
        data.load_dataset("movies", str(tmp_path))
