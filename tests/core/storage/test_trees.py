import enum
import random
import re
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple

import numpy as np
import pytest

from xaccel import CheckpointError
from xaccel.checkpoints.files import Snapshot, read, write
from xaccel.storage import HostTensor, copy_for_saving, map_tensors, pack, unpack

HASHABLE = [
    *(None, True, False, 0, -1, 2**53, -(2**64), 7**9000, 0.1, -0.0, 1.0, 5e-324),
    *(float("inf"), float("-inf"), "", "nan", 'é\n\0"\\', "[{" * 300, "\ud800", "0" * 64),
    *(b"", b"\0\xff", (), (1, ("a", None)), frozenset({1, "a"})),
]
LEAVES = [
    *HASHABLE,
    *(float("nan"), np.float64(0.1), np.float16("nan"), np.bool_(True), np.uint64(2**64 - 1)),
    *(np.complex128(1j), np.str_("ab"), np.bytes_(b"ab"), np.datetime64("2020-01-02")),
    *(np.array(3), np.zeros((0, 2)), np.arange(6).reshape(2, 3).T, np.array([1, 2], ">i2")),
    *(np.array([["a", "bcd"], ["e", ""]]).T, np.array([], "U2"), np.array([5], "m8[ms]")),
    HostTensor("bfloat16", np.array([1, 2], np.uint16)),
    {"type": "tensor", "key": "0"},
    Counter({30: 2, 80: 1, 90: 0}),
    random.Random(0).getstate(),
    np.random.RandomState(0).get_state(),
    np.random.default_rng(0).bit_generator.state,
]


class Foreign:
    """Stands for a framework's tensor."""

    def __init__(self, values):
        self.values = values


def to_host(leaf):
    return HostTensor("int64", np.array(leaf.values)) if isinstance(leaf, Foreign) else None


def random_tree(rng, depth):
    if depth == 0:
        return rng.choice(LEAVES)
    items = [random_tree(rng, rng.randrange(depth)) for _ in range(rng.randrange(5))]
    keys = rng.sample(HASHABLE, len(items))
    mappings = [kind(zip(keys, items)) for kind in (dict, OrderedDict)]
    return rng.choice([items, tuple(items), set(keys), deque(items), deque(items, 7), *mappings])


def nested(depth):
    return {"k": nested(depth - 1)} if depth else 1


def test_trees_keep_their_types_and_values_on_every_route(tmp_path, describe):
    rng = random.Random(0)
    tree = {"leaves": LEAVES, "random": [random_tree(rng, 4) for _ in range(100)]}
    write(tmp_path, Snapshot({}, tree))
    expected = describe(tree)
    assert describe(read(tmp_path).state) == expected
    assert describe(unpack(pack(tree))) == expected
    assert describe(map_tensors(copy_for_saving(tree, to_host), lambda tensor: tensor)) == expected


def test_a_defaultdict_becomes_a_dict(describe):
    tree = defaultdict(list, a=[1])
    assert (
        describe(unpack(pack(tree)))
        == describe(copy_for_saving(tree, to_host))
        == describe({"a": [1]})
    )


def test_a_frozen_tree_shares_nothing_mutable(describe):
    def make():
        return {"a": ([1], np.zeros(2), {1}, deque([[2]], 3), Counter(a=1))}

    tree = make()
    copied = copy_for_saving(tree, to_host)
    items, array, members, queue, counts = tree.pop("a")
    array += 1
    for container in (items, members, queue[0], counts):
        container.clear()
    assert describe(copied) == describe(make())


def test_foreign_tensors_are_converted_for_saving_and_mapped_back():
    kept = HostTensor("int64", np.array([3]))
    copied = copy_for_saving({"a": (Foreign([1, 2]), kept)}, to_host)
    assert copied["a"][1] is kept
    assert map_tensors(copied, lambda tensor: tensor.array.tolist()) == {"a": ([1, 2], [3])}


@pytest.mark.parametrize(
    "value",
    [
        object(),
        len,
        namedtuple("Pair", "a b")(1, 2),
        enum.IntEnum("Level", "LOW").LOW,
        np.array([None]),
        np.zeros(1, [("a", "i4")]),
        np.ma.masked_array([1], [True]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_any_other_value_is_refused_by_its_path(tmp_path, value):
    tree = {"extras": [0, {7: value}]}
    for save in (
        pack,
        lambda t: copy_for_saving(t, to_host),
        lambda t: write(tmp_path, Snapshot({}, t)),
    ):
        with pytest.raises(CheckpointError, match=re.escape("state['extras'][1][7]")):
            save(tree)
    assert not list(tmp_path.iterdir())


def test_the_deepest_tree_that_can_be_written_can_be_read(tmp_path):
    write(tmp_path, Snapshot({}, nested(64)))
    with pytest.raises(CheckpointError, match="64 deep"):
        write(tmp_path, Snapshot({}, nested(65)))
    assert read(tmp_path).state == nested(64)


def test_a_tree_that_contains_itself_is_refused():
    tree = []
    tree += [tree, tree]
    with pytest.raises(CheckpointError, match="contains itself"):
        copy_for_saving(tree, to_host)


def test_truncated_bytes_do_not_unpack():
    data = pack({"a": np.arange(3)})
    for length in range(len(data)):
        with pytest.raises(CheckpointError):
            unpack(data[:length])
