"""What a sample may hold besides pytrees of arrays, and defaults for what it lacks."""

import array
import collections
import copy
import dataclasses
import datetime
import decimal
import functools
import pickle
import types

import jax
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

from structops.data import Loader, collate


@dataclasses.dataclass(frozen=True, slots=True)
class Plain:
    tokens: object
    label: object


class Convertible:
    def __array__(self, dtype=None, copy=None):
        return np.float32([1, 2])


class Exposed:
    def __init__(self):
        self.pixels = np.uint8([3, 4])
        self.__array_interface__ = self.pixels.__array_interface__


@pytest.mark.parametrize(
    "value", [Convertible(), Exposed(), range(2), array.array("h", [1, 2]), bytearray(b"ab")]
)
def test_whatever_numpy_reads_is_an_array(value):
    want = np.stack([np.asarray(value)] * 3)
    batch = collate([{"s": value, "r": value, "p": value}] * 3, ragged="r", pad="p")
    assert_array_equal(batch["s"], want, strict=True)
    assert_array_equal(batch["r"].values, want.ravel(), strict=True)
    assert_array_equal(batch["p"].values, want, strict=True)


@pytest.mark.parametrize(
    "cls", [collections.UserDict, types.MappingProxyType, type("Sub", (dict,), {})]
)
def test_any_mapping_is_a_dict(cls):
    batch = collate([cls({"m": cls({"x": [n] * n}), "y": n}) for n in (1, 2)], ragged="x")
    assert type(batch) is type(batch["m"]) is dict
    assert (batch["m"]["x"].values.tolist(), batch["y"].tolist()) == ([1, 2, 2], [1, 2])


def test_sequences_records_and_arrays_of_objects():
    queues = [collections.deque([1, 2]), collections.UserList([3, 4])]
    assert_array_equal(collate(queues), [[1, 3], [2, 4]])
    assert collate(queues, ragged="").values.tolist() == [1, 2, 3, 4]
    batch = collate(np.array([(1, 0.5, "a"), (2, 1.5, "b")], "i4,f4,U1"))
    assert (batch["f0"].tolist(), batch["f1"].tolist(), batch["f2"]) == (
        [1, 2],
        [0.5, 1.5],
        ["a", "b"],
    )
    assert_array_equal(collate([np.array([1, 2.5], object)]), [[1, 2.5]], strict=True)


def test_a_plain_dataclass_is_joined_by_field_and_enters_jit():
    samples = [Plain(np.ones(n), n) for n in (1, 2)]
    (batch,) = Loader(samples, 2, collate=functools.partial(collate, ragged="tokens"))
    assert isinstance(batch, Plain) and not jax.tree_util.is_tree_node(Plain)
    assert jax.jit(lambda b: b.label + b.tokens.lengths)(batch).tolist() == [2, 4]
    assert pickle.loads(pickle.dumps(collate([Plain(1, 2)]))).label.tolist() == [2]


def test_rows_of_a_table():
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame({"a": [1.0, 2.0], "b": [3, 4], "city": [None, "Oslo"]})
    numbers = table[["a", "b"]]
    assert_array_equal(collate([numbers.iloc[0], numbers.iloc[1]]), numbers.to_numpy())
    batch = collate([table.iloc[0], table.iloc[1]], skip="a")
    assert (batch["b"].tolist(), batch["city"][1], len(batch)) == ([3, 4], "Oslo", 2)
    with pytest.raises(ValueError, match=r"labels \['b', 'a'\] in sample 1"):
        collate([numbers.iloc[0], numbers[["b", "a"]].iloc[1]])


def test_other_objects_arrive_as_a_list():
    others = [object(), {1}, datetime.date(2000, 1, 1), decimal.Decimal(1), jax.random.key(0)]
    others += [scipy.sparse.eye_array(2), np.array(["a", None])]
    (batch,) = Loader([others] * 2, 2)
    for got, want in zip(batch, others, strict=True):
        assert type(got) is list and [x is want for x in got] == [True, True]


@pytest.mark.filterwarnings("error")
def test_lists_of_words_or_objects_have_one_form():
    for lists in (
        [["a", "b"], [], ["c"]],
        [["a", "b"], ["c", "d"]],
        [["a", "b"]],
        [[], []],
        [[b"a", None], [np.nan, b"d"]],
        [[["a"], ["b"]], [["c"], ["d"]]],
        [[{"role": "a"}], [{"role": "b"}]],
        [[datetime.date.min], [datetime.date.max]],
    ):
        assert collate(lists) == collate(lists, handlers={"": list}) == lists
        assert collate([{"w": value} for value in lists]) == {"w": lists}
    assert collate([("a", "b"), ("c", "d")]) == (["a", "c"], ["b", "d"])
    assert collate([("a", "b"), ("c",)], ragged="") == [("a", "b"), ("c",)]
    words, numbers = collate([["a", 1], ["b", 2]])
    assert (words, numbers.tolist()) == (["a", "b"], [1, 2])
    for varying in ([("a", "b"), ("c",)], [[{"id": 1}], [{"id": 2}, {"id": 3}]]):
        with pytest.raises(ValueError, match=r"of length.*`handlers`"):
            collate(varying)


def test_defaults():
    samples = [{"y": 1, "m": {"t": [4, 5]}}, {"y": None, "m": {}, "s": "b"}, {"m": None}]
    before = copy.deepcopy(samples)
    defaults = {"y": -1, "m.t": [], "s": "", "m.never": 0.5}
    for order in ([0, 1, 2], [2, 1, 0], [2]):
        batch = collate([samples[i] for i in order], ragged="t", defaults=defaults)
        assert batch["y"].tolist() == [[1, -1, -1][i] for i in order]
        assert batch["s"] == [["", "b", ""][i] for i in order]
        assert batch["m"]["t"].lengths.tolist() == [[2, 0, 0][i] for i in order]
        assert batch["m"]["never"].tolist() == [0.5] * len(order)
    assert samples == before
    assert collate(samples[::-1], defaults={"t": [0, 0]}, skip=("y", "s"))["m"]["t"][1].sum() == 5
    assert collate([(1, None), (2, 3)], defaults={1: 0})[1].tolist() == [0, 3]
    assert collate([{7: 1}, {}], defaults={"7": 0})[7].tolist() == [1, 0]
    assert collate([Plain(1, None)], defaults={"label": 9}).label.tolist() == [9]
    with pytest.raises(ValueError, match=r"defaults names field 'z'.*tuple"):
        collate([(1, 2)], defaults={"z": 0})
    with pytest.raises(TypeError, match="defaults must be a dict"):
        collate([{}], defaults=["y"])


def test_a_missing_string_or_object_stays_in_its_list():
    for values in (
        ["a", None],
        [None, "a"],
        [None, datetime.date.min],
        [collections.UserString("a")],
    ):
        assert collate([{"v": value} for value in values])["v"] == values
    assert collate([{}, {"s": "a"}], defaults={"s": None})["s"] == [None, "a"]
    with pytest.raises(ValueError, match="None in sample 1"):
        collate([1, None])


@pytest.mark.parametrize("options", [{}, {"ragged": ""}, {"pad": ""}])
def test_tables_must_have_their_columns_in_one_order(options):
    table = pytest.importorskip("pandas").DataFrame({"a": [1.0, 2.0], "b": [3.0, 4.0]})
    assert jax.tree.leaves(collate([table, table], **options))[0].sum() == 20
    with pytest.raises(ValueError, match=r"labels \['b', 'a'\] in sample 1"):
        collate([table, table[["b", "a"]]], **options)


def test_a_table_is_no_dataset():
    with pytest.raises(TypeError, match="DataFrame, which gives a column"):
        Loader(pytest.importorskip("pandas").DataFrame(np.eye(2)), 2)


def test_long_doubles_are_narrowed():
    (batch,) = Loader(np.longdouble([0.5, 2]), 2)
    assert batch.tolist() == [0.5, 2]
