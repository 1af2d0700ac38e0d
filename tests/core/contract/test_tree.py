import collections
import collections.abc
import dataclasses
import types

import numpy as np
import pytest

import xaccel
from xaccel.contract import tree
from xaccel.loading.collate import Collate

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Graph:
    nodes: object
    name: str


def test_containers_keep_their_types_and_the_original_is_untouched():
    batch = [Pair(1, (2,)), collections.OrderedDict(a=3), Graph(4, "g"), collections.UserDict(b=5)]
    doubled = tree.map_leaves(lambda leaf: leaf * 2, batch)
    assert doubled == [Pair(2, (4,)), {"a": 6}, Graph(8, "gg"), {"b": 10}]
    assert list(map(type, doubled)) == list(map(type, batch))
    assert (batch[1]["a"], batch[3]["b"]) == (3, 5)


def test_a_read_only_mapping_becomes_a_dict():
    assert tree.map_leaves(abs, types.MappingProxyType({"a": -1})) == {"a": 1}


def test_collate_stacks_nested_lists_of_numbers_and_keeps_missing_fields():
    samples = [Pair([[1, 2], [3, 4]], None), Pair([[5, 6], [7, 8]], None)]
    batch = Collate(np.stack)(samples)
    assert (batch.x.tolist(), batch.y) == ([sample.x for sample in samples], None)


@pytest.mark.parametrize(
    "samples", [[np.zeros(2), np.zeros(3)], [[1], [1, 2]], [{"a": 1}, {"b": 1}], [1, np.zeros(2)]]
)
def test_samples_that_do_not_stack_ask_for_a_collate_function(samples):
    with pytest.raises(xaccel.DataError, match="collate function"):
        Collate(np.stack)(samples)


def test_a_mapping_of_ones_own_is_never_written_to():
    class Own(collections.abc.MutableMapping):
        def __init__(self):
            self.inner = {"x": 1}

        __getitem__ = lambda self, key: self.inner[key]  # noqa: E731
        __setitem__ = lambda self, key, value: self.inner.update({key: value})  # noqa: E731
        __delitem__ = __len__ = None
        __iter__ = lambda self: iter(self.inner)  # noqa: E731

        def keys(self):
            return self.inner.keys()

    own = Own()
    assert (tree.map_leaves(str, own), own.inner) == ({"x": "1"}, {"x": 1})


def test_a_field_called_to_is_a_field():
    edge = collections.namedtuple("Edge", "source to")(1, 2)
    assert tree.map_leaves(str, edge) == ("1", "2")


def test_a_samples_strings_are_fields():
    assert Collate(np.stack)([("a", "A"), ("b", "B"), ("c", "C")]) == (list("abc"), list("ABC"))
