import contextlib
import csv
import gzip
import hashlib
import itertools
import math
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import duckdb
import numpy as np
import pytest

from xaccel.cli import main
from xaccel.data import FeatureSpec, SplitBinaryDataset
from xaccel.data.converting import database, output

ROWS = [
    ["clicked", "price", "user", "city"],
    ["1", "0.5", "007", "Oslo"],
    ["0", "", "7", "São Paulo, SP"],
    ["0", "-2", "7", ""],
    ["1", "1e3", "1e5", 'a "b"'],
    ["0", "3", "100000", "Oslo"],
]
COLUMNS = ["--label", "clicked", "--numerical", "price", "--categorical", "user,city"]
EXPECTED = [
    [[0.5], [0], [-2], [1000], [3]],
    [[2, 1], [1, 2], [1, 0], [4, 3], [3, 1]],
    [1, 0, 0, 1, 0],
]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, rows=ROWS, encoding="utf-8", **dialect):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    with open(name, "w", newline="", encoding=encoding) as file:
        csv.writer(file, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return name


def convert(*words):
    assert main(["convert", "out", *words]) == 0
    return FeatureSpec.from_yaml("out/spec.yaml")


def read(spec, mapping="train"):
    def plain(part):
        if isinstance(part, dict):
            return {name: ids.tolist() for name, ids in part.items()}
        return None if part is None else part.tolist()

    return list(map(plain, SplitBinaryDataset(spec, mapping).read_batch(slice(None))))


@pytest.fixture
def refused(capsys):
    def refused(message, *words):
        before = sorted(Path().rglob("*"))
        assert main(["convert", "out", *words]) == 1
        assert re.search(message, capsys.readouterr().err)
        assert sorted(Path().rglob("*")) == before

    return refused


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"delimiter": "\t"},
        {"delimiter": ";", "lineterminator": "\r\n", "encoding": "utf-8-sig"},
        {"delimiter": "|", "quoting": csv.QUOTE_ALL},
        {"rows": [[f" {value} " for value in row] for row in ROWS]},
        {"rows": [[*row[::-1], "unused"] for row in ROWS]},
        {"rows": [[name.upper() for name in ROWS[0]], *ROWS[1:]]},
        {"rows": [*ROWS[:3], [], *ROWS[3:], []]},
        {"rows": [[{"1": "TRUE", "0": "false"}.get(row[0], row[0]), *row[1:]] for row in ROWS]},
    ],
)
def test_a_file_gives_the_same_rows_however_it_was_saved(how):
    assert read(convert("--train", save("a.csv", **how), *COLUMNS)) == EXPECTED


def test_files_follow_one_another_and_are_matched_by_their_headers():
    save("b.csv", [row[::-1] for row in [ROWS[0], *ROWS[3:]]], delimiter="\t")
    Path("b.data").write_bytes(gzip.compress(Path("b.csv").read_bytes()))
    assert read(convert("--train", save("a.csv", ROWS[:3]), "b.data", *COLUMNS)) == EXPECTED


def test_the_vocabulary_has_the_training_values_that_are_common_enough():
    test = save("b.csv", [ROWS[0], *[["1", "1", "new", " Oslo"]] * 2, ["0", "1", "7", "a"]])
    spec = convert("--train", save("a.csv"), "--test", test, *COLUMNS, "--min-count=2")
    assert read(spec)[1] == [[0, 1], [1, 0], [1, 0], [0, 0], [0, 1]]
    assert read(spec, "test")[1] == [[0, 1], [0, 1], [1, 0]]
    assert spec.cardinalities == {"user": 2, "city": 2}
    kept = spec.directory / spec.metadata["vocabulary"]["city"]
    assert kept.read_text() == "id,value,count\n1,Oslo,2\n"


def test_an_accent_is_the_same_in_either_unicode_form():
    rows = [ROWS[0], [1, 1, "a", "S\u00e3o"], [0, 1, "A", "Sa\u0303o"]]
    assert read(convert("--train", save("a.csv", rows), *COLUMNS))[1] == [[2, 1], [1, 1]]


def test_a_hash_is_md5s_and_covers_unseen_values():
    def expected(value):
        return 1 + int(hashlib.md5(value.encode()).hexdigest()[:15], 16) % 999 if value else 0

    files = ["--train", save("a.csv", ROWS[:2]), "--test", save("b.csv")]
    spec = convert(*files, *COLUMNS, "--hash", "1000")
    assert read(spec, "test")[1] == [list(map(expected, row[2:])) for row in ROWS[1:]]
    assert spec.cardinalities == {"user": 1000, "city": 1000}


def test_columns_by_number_with_log1p_and_several_labels():
    rows = [[*row, index / 2] for index, row in enumerate(ROWS[1:])]
    columns = ["--label", "1,5", "--numerical", "2", "--categorical", "3-4", "--no-header"]
    numerical, ids, labels = read(convert("--train", save("a", rows), *columns, "--log1p"))
    assert np.ravel(numerical) == pytest.approx([math.log(x) for x in (1.5, 1, 1, 1001, 4)])
    assert (ids, labels) == (EXPECTED[1], [[1, 0], [0, 0.5], [0, 1], [1, 1.5], [0, 2]])


def test_order_and_identity_hold_through_many_blocks_and_late_surprises(monkeypatch):
    monkeypatch.setattr("xaccel.data.converting.rows._BLOCK_ROWS", 30_000)
    monkeypatch.setattr(output, "BLOCK_VALUES", 100_000)
    late = [
        "0012",
        "12.0",
        "12345678901234567890",
        "12345678901234567891",
        "a,b",
        "#1",
        "NA",
        "'x'",
    ]
    values = [*map(str, np.random.default_rng(0).integers(0, 5000, 260_000)), *late]
    rows = [[value, index % 2, index, "x" * 100] for index, value in enumerate(values)]
    columns = ["--categorical=1", "--label=2", "--numerical=3", "--no-header"]
    spec = convert("--train", save("a.csv", rows), *columns)
    with open("out/vocabulary/cat_0.csv", newline="") as file:
        names = {int(row["id"]): row["value"] for row in csv.DictReader(file)}
    numerical, ids, _ = SplitBinaryDataset(spec, "train").read_batch(slice(None))
    assert [names[each] for each in ids[:, 0].tolist()] == values
    assert (numerical[:, 0] == np.arange(len(values))).all()


def test_the_result_is_the_same_whichever_file_is_finished_first(monkeypatch):
    def backwards(self, jobs):
        return contextlib.nullcontext([job() for job in jobs[::-1]])

    def written():
        convert("--train", save("a.csv"), *COLUMNS)
        files = {file: file.read_bytes() for file in Path("out").rglob("*.*")}
        shutil.rmtree("out")
        return files

    usual = written()
    monkeypatch.setattr(database.Database, "overlapping", backwards)
    assert written() == usual


def test_parquet_has_the_ids_of_text_and_its_lists_are_multihot():
    duckdb.execute(
        "COPY (FROM (VALUES (true, 1.5::FLOAT, 7::DOUBLE, ['b', 'a']), (false, NULL, NULL, []),"
        "(true, 2, 8, ['b'])) t(y, x, id, tags)) TO 'a.parquet'"
    )
    test = save("b.csv", [["tags", "y", "x", "id"], ["a|c", 0, 1, 8]])
    columns = ["--label=y", "--numerical=x", "--categorical=id,tags"]
    spec = convert("--train", "a.parquet", "--test", test, *columns)
    bags = {"tags": [[1, 2], [-1, -1], [1, -1]]}
    assert read(spec) == [[[1.5], [0], [2]], [[1], [0], [2]], bags, [1, 0, 1]]
    assert read(spec, "test") == [[[1]], [[2]], {"tags": [[2, 0]]}, [0]]


@pytest.mark.parametrize("name", ["a*.csv", "a[1].csv", "it's?.csv", "price=9/a.csv"])
def test_a_files_name_is_only_a_name(name):
    for other in ("a1.csv", "it's1.csv"):
        save(other, ROWS[:2])
    assert read(convert("--train", save(name), *COLUMNS)) == EXPECTED


def test_a_columns_name_is_only_text():
    names = ["no", "x'); DROP TABLE rows0_0; --", 'a "b", {0}', "rowid"]
    columns = ["--label=no", "--numerical", names[1], "--categorical=3,4"]
    spec = convert("--train", save("a.csv", [names, *ROWS[1:]]), *columns)
    assert [*spec.labels, *spec.numerical, *spec.categorical] == names
    assert read(spec) == EXPECTED


@pytest.mark.parametrize(
    ("row", "message"),
    [
        *[
            (["1", x, "a", "b"], f"column 'price': '{x}' is not a finite number")
            for x in ("1,5", "NaN", "inf", "n/a")
        ],
        (["1", "1e40", "a", "b"], "column 'price': '1e40' does not fit float32"),
        (["", "1", "a", "b"], "column 'clicked': a blank"),
        (ROWS[0], "column 'clicked': 'clicked'"),
        (["1", "1", "a"], "column 'city': the row has fewer"),
        (["1", "1", "a", "b", "c"], "column 5: the row has more"),
    ],
)
def test_a_fault_is_named_by_its_file_row_and_column(refused, row, message):
    files = [save("a.csv"), save("b.csv", [*ROWS[:3], row, *ROWS[3:]])]
    refused(f"b.csv, row 4, {message}", "--train", *files, *COLUMNS)


def test_a_file_that_cannot_be_read_whole_is_refused(refused):
    many = [ROWS[0], *([index % 2, index, index, "é"] for index in range(30_000))]
    packed = gzip.compress(Path(save("a.csv", many)).read_bytes())
    Path("cut.gz").write_bytes(packed[: len(packed) // 2])
    Path("open.csv").write_text('clicked,price,user,city\n1,1,a,b\n1,1,a,"b\n0,1,a,b\n')
    Path("mixed.csv").write_bytes(b"clicked,price,user,city\n1,1,a,b\n1,1,a,b\r\n0,1,a,b\n")
    for name, message in [
        ("cut.gz", "cut.gz"),
        ("mixed.csv", "mixed.csv, row 3"),
        ("s3://bucket/a.csv", "not a URL"),
        (save("r.csv", [ROWS[0], *([1, 1, *r[1:]] for r in ROWS[1:] * 9)]), "row 2, column 5"),
        ("open.csv", "open.csv, row 3"),
        (save("latin.csv", encoding="latin-1"), "latin.csv, row 3.*UTF-8"),
        (save("title.csv", [["Clicks"], *ROWS]), "title.csv, row 1"),
        (save("header.csv", ROWS[:1]), "header.csv has no rows"),
        (save("empty.csv", []), "empty.csv is empty"),
        ("missing.csv", "Cannot read missing.csv"),
    ]:
        refused(message, "--train", name, *COLUMNS)


def test_columns_that_are_chosen_wrongly_are_refused(refused):
    files = ["--train", save("a.csv")]
    refused("row 1: unknown column 'click'. Did you mean 'clicked'", *files, "--label=click")
    refused("has columns 1 to 4, and so not 3-5", *files, "--label=1", "--numerical=3-5")
    refused("--hash and --min-count are for categorical", *files, "--label=1", "--hash=9")
    refused("'clicked' is chosen twice", *files, "--label=1", "--numerical=clicked")
    refused("pass --no-header", "--train", save("b.csv", ROWS[1:]), "--label=1", "--numerical=2")
    refused("pass --no-header", "--train", save("c.csv", [[True, "a"], [False, "b"]]), "--label=1")


def test_without_duckdb_the_extra_is_named(refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "duckdb", None)
    refused(r"pip install 'xaccel\[convert\]'", "--train", save("a.csv"), *COLUMNS)


@pytest.mark.parametrize("theirs", ["spec.yaml", "train/a.csv", "vocabulary/words.txt"])
def test_nothing_is_replaced(refused, theirs):
    save(f"out/{theirs}")
    refused("already exists", "--train", save("a.csv"), *COLUMNS)


KILLED = """
import itertools, os, signal, sys
from xaccel.cli import main
calls = itertools.count(1)
def hook(event, arguments):
    if event == "os.rename" and next(calls) == int(sys.argv[1]):
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(hook)
main(sys.argv[2:])
"""


def test_a_killed_run_leaves_no_dataset_and_can_be_repeated():
    words = ["--train", save("out/a.csv"), *COLUMNS]
    for renames in itertools.count(1):
        command = [sys.executable, "-c", KILLED, str(renames), "convert", "out", *words]
        status = subprocess.run(command, timeout=120).returncode
        if status == 0:
            break
        assert status == -signal.SIGKILL
        assert not Path("out/spec.yaml").exists()
    assert renames > 3
    assert read("out/spec.yaml") == EXPECTED
    assert sorted(os.listdir("out")) == ["a.csv", "spec.yaml", "train", "vocabulary"]


SPEC = """
channel_spec:
  label: [clicked]
  map: []
  numerical: [price, age]
  onehot_categorical: [user, shop, city]
  multihot_categorical: [topics]
feature_spec:
  clicked: {}
  price: {}
  age: {dtype: float16}
  user: {cardinality: 200}
  shop: {cardinality: auto}
  city: {}
  topics: {cardinality: 50, max_hotness: 3}
metadata: {source: logs}
source_spec:
  train:
  - {type: csv, features: [topics, clicked, user, note, shop], files: [a.csv]}
  - {type: csv, features: [age, price, city], files: [b1.csv, b2.csv]}
"""


def csv_spec(last=("[]", 1, "", "", 2)):
    save("in/a.csv", [["[4, 0, 49]", 1, 199, "x", 0], ["[7]", 0, "3.0", "y", 11], last])
    save("in/b1.csv", [[20, 0.5, "Rome"]])
    save("in/b2.csv", [["price", "age", "city"], [1.5, 21, "Oslo"], [2.5, 22, "Oslo"]])
    Path("in/spec.yaml").write_text(SPEC)
    return "--spec", "in/spec.yaml"


def test_a_csv_spec_keeps_its_ids_and_joins_its_chunks():
    spec = convert(*csv_spec())
    assert read(spec) == [
        [[0.5, 20], [1.5, 21], [2.5, 22]],
        [[199, 0, 2], [3, 11, 1], [0, 2, 1]],
        {"topics": [[4, 0, 49], [7, -1, -1], [-1, -1, -1]]},
        [1, 0, 1],
    ]
    assert spec.cardinalities == {"user": 200, "shop": 12, "city": 3, "topics": 50}
    assert (spec.dtypes["age"], spec.metadata["source"]) == (np.float16, "logs")


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (["[1]", 1, 200, "", 2], "a.csv, row 3, column 'user': '200' is not .* 0 to 199"),
        (["[1]", 1, 1, "", "x"], "a.csv, row 3, column 'shop': 'x' is not a whole number"),
        (["[1, 50]", 1, 1, "", 2], "a.csv, row 3, column 'topics': .* 0 to 49"),
        (["[1, 2, 3, 4]", 1, 1, "", 2], "a.csv, row 3, column 'topics': .* more than 3 values"),
        ([], "b1.csv has 3 rows, but in/a.csv has 2"),
    ],
)
def test_data_that_contradicts_its_spec_is_refused(refused, last, message):
    refused(message, *csv_spec(last))


def test_lists_of_text_get_the_same_ids_when_every_row_is_a_block(monkeypatch):
    monkeypatch.setattr("xaccel.data.converting.rows._BLOCK_ROWS", 1)
    tags = "[['b', 'a'], [], NULL, ['c', 'a ', ''], ['a', 'c']]"
    duckdb.execute(f"COPY (SELECT 1 AS y, unnest({tags}) AS tags) TO 'a.parquet'")
    spec = convert("--train=a.parquet", "--label=y", "--categorical=tags")
    assert read(spec)[2] == {"tags": [[3, 1, -1], [-1] * 3, [-1] * 3, [2, 1, 0], [1, 2, -1]]}


def test_a_fault_after_many_blocks_is_named_by_its_row(refused):
    rows = [[1, "x" * 100]] * 300_000
    name = save("a.csv", [*rows, [1], *rows[:9]])
    words = "--no-header", "--label=1", "--categorical=2"
    refused("a.csv, row 300001, column 2: the row has fewer", "--train", name, *words)
