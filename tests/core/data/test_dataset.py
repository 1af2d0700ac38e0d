import errno
import mmap
import os
import pickle
import struct

import numpy as np
import pytest

from xaccel import ConfigError, DataError
from xaccel.data import FeatureSpec, SplitBinaryDataset

pytestmark = pytest.mark.usefixtures("train")

ROWS = [slice(0, 4), slice(1, 2), slice(3, 9), slice(2, 2), np.array([3, 0, 3]), np.arange(0)]


@pytest.mark.parametrize("rows", ROWS, ids=str)
def test_a_batch_holds_the_rows_asked_for_in_channel_order(spec_file, columns, rows):
    dataset = SplitBinaryDataset(FeatureSpec.from_yaml(spec_file()), "train")
    batch = dataset.read_batch(rows)
    assert len(dataset) == 4
    assert [part.dtype for part in batch] == [np.float16, np.int64, np.float32]
    for part, whole in zip(batch, columns):
        assert np.array_equal(part, np.array(whole)[rows])
    assert batch[1].T.flags.c_contiguous


def test_a_batch_is_a_writable_copy_even_when_no_dtype_changes(spec_file, train):
    (train / "user.bin").write_bytes(struct.pack("<4q", 1, 2, 3, 4))
    (train / "label.bin").write_bytes(struct.pack("<4f", 1, 2, 3, 4))
    path = spec_file(("int32", "int64"), ("bool", "float32"))
    dataset = SplitBinaryDataset(path, "train", categorical=["user"])
    for part in dataset.read_batch(slice(0, 4)):
        part[:] = 0
    assert all(part.all() for part in dataset.read_batch(slice(0, 4)))


def test_features_come_in_the_order_asked_for(spec_file):
    dataset = SplitBinaryDataset(spec_file(), "train", categorical=["item", "user"])
    assert dataset.read_batch(slice(1, 2))[1].tolist() == [[7, 70_000]]


def test_parts_that_are_not_read_are_none_and_need_no_files(spec_file, train):
    for name in ("numerical.bin", "user.bin", "item.bin"):
        (train / name).unlink()
    dataset = SplitBinaryDataset(spec_file(), "train", numerical=False, categorical=[])
    numerical, categorical, label = dataset.read_batch(slice(0, 2))
    assert (numerical, categorical, label.tolist()) == (None, None, [1, 0])


def test_a_spec_without_a_label_gives_none_for_it(spec_file):
    dataset = SplitBinaryDataset(spec_file(("label: [clicked]", "label: []")), "train")
    assert dataset.read_batch(slice(0, 2))[2] is None


@pytest.mark.parametrize("rows", [slice(1, 3), np.array([1, 2])], ids=str)
@pytest.mark.parametrize(
    ("channel", "expected"), [("[age, price]", [[21, 1.5], [22, 2.5]]), ("[age]", [[21], [22]])]
)
def test_numerical_columns_follow_the_channel_not_the_file(spec_file, rows, channel, expected):
    path = spec_file(("&dense [price, age]", channel), ("*dense", "[price, age]"))
    assert SplitBinaryDataset(path, "train").read_batch(rows)[0].tolist() == expected


def test_categorical_features_may_share_a_file(spec_file, train):
    (train / "item.bin").write_bytes(struct.pack("<8i", 1, 10, 2, 20, 3, 30, 4, 40))
    path = spec_file(
        ("int8", "int32"),
        ("features: [item]", "features: [item, user]"),
        ("  - {type: split_binary, features: [user], files: [train/user.bin]}\n", ""),
    )
    batch = SplitBinaryDataset(path, "train").read_batch(np.array([3, 0]))
    assert batch[1].tolist() == [[40, 4], [10, 1]]


def test_unsigned_ids_are_widened_exactly(spec_file, train):
    (train / "user.bin").write_bytes(struct.pack("<4Q", *[2**62 + 1] * 4))
    path = spec_file(("int32, cardinality: 100000", "uint64, cardinality: 9e18"))
    assert SplitBinaryDataset(path, "train").read_batch(slice(1, 2))[1].tolist() == [[2**62 + 1, 7]]


def test_a_huge_dataset_opens_and_pickles_without_being_read(spec_file, train, packed):
    rows = 2**32
    for name, content in packed.items():
        os.truncate(train / name, rows * len(content) // 4)
    pickled = pickle.dumps(SplitBinaryDataset(spec_file(), "train", categorical=["item"]))
    assert len(pickled) < 4000
    dataset = pickle.loads(pickled)
    assert len(dataset) == rows
    assert dataset.read_batch(np.array([rows - 1, 2]))[1].tolist() == [[0], [99]]


def test_a_relative_path_survives_a_change_of_directory(spec_file, train, monkeypatch):
    monkeypatch.chdir(spec_file().parent)
    spec = FeatureSpec.from_yaml("spec.yaml")
    monkeypatch.chdir(train)
    assert len(SplitBinaryDataset(spec, "train")) == 4


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("user.bin", None, "Cannot read .*user.bin, the file of 'user'"),
        ("user.bin", 15, "user.bin is truncated"),
        ("label.bin", 0, "label.bin is truncated"),
        ("numerical.bin", 14, "numerical.bin is truncated"),
        ("numerical.bin", 12, "numerical.bin holds 3 rows .* holds 4"),
        ("item.bin", 5, "item.bin holds 5 rows .* holds 4"),
    ],
)
def test_a_damaged_file_is_named_on_opening(spec_file, train, name, size, message):
    if size is None:
        (train / name).unlink()
    else:
        os.truncate(train / name, size)
    with pytest.raises(DataError, match=message):
        SplitBinaryDataset(spec_file(), "train")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"mapping": "valid"}, DataError, "unknown mapping 'valid'.* train"),
        ({"categorical": ["users"]}, DataError, "'users'. Did you mean 'user'"),
        ({"categorical": ["age"]}, DataError, "unknown categorical feature 'age'"),
        ({"categorical": ["user", "user"]}, DataError, "'user' is listed 2 times"),
        ({"categorical": "user"}, ConfigError, "must be a list of names"),
        ({"categorical": {"user", "item"}}, ConfigError, "must be a list of names"),
        ({"numerical": ["age"]}, ConfigError, "numerical must be True or False"),
    ],
)
def test_a_wrong_argument_is_named(spec_file, arguments, error, message):
    with pytest.raises(error, match=message):
        SplitBinaryDataset(spec_file(), **{"mapping": "train", **arguments})


def test_a_feature_that_no_file_holds_is_named(spec_file):
    path = spec_file(("  - {type: split_binary, features: [item], files: [train/item.bin]}\n", ""))
    with pytest.raises(DataError, match="train holds the feature 'item'"):
        SplitBinaryDataset(path, "train")


def test_running_out_of_file_descriptors_names_the_limit(spec_file, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(mmap, "mmap", refuse)
    with pytest.raises(DataError, match="raise `ulimit -n`"):
        SplitBinaryDataset(spec_file(), "train")
