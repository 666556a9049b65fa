"""Nothing that a transform, a collate or a source overwrites reaches the dataset or a batch."""

import collections
import dataclasses
import sys
import threading
import types

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from structops.data import Loader, _copies, collate

pytestmark = pytest.mark.filterwarnings("error")
Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(slots=True)
class Box:
    x: object


def halve(x):
    x /= 2
    return x


def assign(sample):
    sample["x"] = sample["x"] / 2
    return sample["x"]


@pytest.mark.parametrize("size", [1, 10_000])
@pytest.mark.parametrize("trial", [0, 2**25])
@pytest.mark.parametrize(
    ("wrap", "edit"),
    [
        (lambda x: x, halve),
        (lambda x: {"x": x}, assign),
        (lambda x: (x, 0), lambda s: halve(s[0])),
        (lambda x: collections.UserDict(x=x), assign),
        (lambda x: {"a": [Pair(Box(x), 0)]}, lambda s: halve(s["a"].pop().x.x)),
        (lambda x: types.SimpleNamespace(x=x, lock=threading.Lock()), lambda s: halve(s.x)),
        (lambda x: np.array([None, x], object), lambda s: halve(s[1])),
        (lambda x: x.view([("x", float, x.shape)])[0], assign),
    ],
)
def test_a_transform_or_collate_may_edit_its_sample(wrap, edit, size, trial, monkeypatch):
    monkeypatch.setattr(_copies, "_TRIAL_BYTES", trial)
    arrays = [np.full(size, 64.0) for _ in range(3)]
    dataset = list(map(wrap, arrays))
    join = lambda samples: np.stack(list(map(edit, samples)))
    for options in (
        {"transform": lambda sample, rng: edit(sample)},
        {"collate": join},
    ):
        loader = Loader(dataset, 3, **options)
        assert_array_equal([*loader, *loader], np.full((2, 3, size), 32))
    assert_array_equal(arrays, np.full((3, size), 64))


def test_tables_and_images_are_copied_too():
    pandas, image = pytest.importorskip("pandas"), pytest.importorskip("PIL.Image")
    dataset = [(pandas.DataFrame({"a": [64.0]}), image.new("L", (1, 1), 64))]

    def transform(sample, rng):
        table, picture = sample
        table.loc[0, "a"] /= 2
        picture.putpixel((0, 0), picture.getpixel((0, 0)) // 2)
        return sample

    loader = Loader(dataset, 1, transform=transform)
    assert_array_equal([*loader, *loader], np.full((2, 2, 1, 1, 1), 32))


def test_large_arrays_are_not_copied_for_a_transform_that_only_reads(monkeypatch):
    monkeypatch.setattr(_copies, "_TRIAL_BYTES", 0)
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    data = np.zeros((4, 10_000))
    (shared,) = Loader(data, 4, transform=lambda x, rng: np.shares_memory(x, data))
    assert shared.tolist() == [True] * 4


def test_a_second_call_draws_the_same_numbers(monkeypatch):
    monkeypatch.setattr(_copies, "_TRIAL_BYTES", 0)
    data = np.zeros((2, 10_000))
    (edited,) = Loader(data, 2, transform=lambda x, rng: np.add(x, rng.random(), out=x))
    (fresh,) = Loader(data, 2, transform=lambda x, rng: x + rng.random())
    assert_array_equal(edited, fresh)


class Refilling:
    """Sample `i` holds `max(i - quiet, 0)`, and is always the same object."""

    def __init__(self, size, wrap, quiet=0):
        self.size, self.buffer, self.quiet = size, np.zeros(1, np.int32), quiet
        self.sample = wrap(self.buffer)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.buffer[:] = max(index - self.quiet, 0)
        return self.sample


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"a": [Box(x[:])]}, memoryview])
def test_a_source_may_refill_one_buffer(wrap):

    source = Refilling(4, wrap)
    for loader in (
        Loader((source[i] for i in range(4)), 2),
        Loader((source[i] for i in range(4)), 4, collate=lambda samples: collate(samples)),
        Loader(source, 2),
        Loader(range(4), 2, transform=lambda i, rng: source[i]),
    ):
        assert np.ravel(jax.tree.leaves(list(loader))).tolist() == [0, 1, 2, 3]


def test_a_refill_that_shows_late():
    got = np.concatenate(list(Loader(Refilling(400, lambda x: x, quiet=300), 8))).ravel()
    assert_array_equal(got, np.maximum(np.arange(400) - 300, 0))


def test_a_generator_that_refills_a_dict():
    def rows():
        row = {}
        for row["i"] in range(4):
            yield row

    assert [batch["i"].tolist() for batch in Loader(rows(), 2)] == [[0, 1], [2, 3]]


class Node:
    def __init__(self, x, before=None):
        self.x, self.before = np.full(2, x, np.float32), before


def test_a_plain_object_keeps_its_identity_and_its_state():
    nodes = [Node(0)]
    for i in range(1, 2000):
        nodes.append(Node(i, nodes[-1]))
    labels = {node: i for i, node in enumerate(nodes)}
    (batch,) = Loader(nodes[-4:], 4, transform=lambda node, _: labels[node])
    assert_array_equal(batch, range(1996, 2000))

    def edit(node, _):
        node.x /= 2
        node.before.x = None
        return node

    loader = Loader(nodes[1:5], 4, transform=edit, collate=lambda s: np.stack([n.x for n in s]))
    for _ in range(2):
        assert_array_equal(next(iter(loader))[:, 0], [0.5, 1, 1.5, 2])
    assert [node.x[0] for node in nodes[:5]] == [0, 1, 2, 3, 4]
