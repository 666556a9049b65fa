"""Workers follow a dataset that changes between epochs, and draw numbers of their own."""

import contextlib
import os
import random
import sqlite3
import types

import jax
import numpy as np
import pytest
from numpy.random import rand

from structops.data import Loader
from structops.data._transport.pickling import is_shipped, ship
from structops.data._transport.sharing import Store


def test_any_change_is_seen():
    large, small, options = np.arange(4096.0), np.arange(3), {"scale": 1}
    job = types.SimpleNamespace(rows=[large, small], f=lambda x: options["scale"] * x, db=None)
    for change in (
        lambda: np.negative(large, out=large),
        lambda: np.random.default_rng(0).shuffle(large),
        lambda: small.fill(7),
        lambda: options.update(scale=2),
        lambda: job.rows.append(large[::2]),
        lambda: job.rows.extend(map(str, range(9000))),
        lambda: job.rows.__setitem__(-1, "8998"),
        lambda: job.rows.extend(np.zeros(300) for _ in range(200)),
        lambda: job.rows[-100].put(7, -0.0),
        lambda: job.rows[-1].put(299, 1),
        lambda: job.rows.append(job.rows.pop().reshape(2, -1).copy()),
        lambda: job.rows.append(job.rows.pop().view(int).copy()),
        lambda: job.rows.pop(),
        lambda: job.rows.clear(),
    ):
        with contextlib.closing(Store()) as store:
            shipment, _ = ship(job, [], store, files=True)
            assert is_shipped(job, shipment, store)
            change()
            assert not is_shipped(job, shipment, store)


def test_a_dataset_may_change_its_length():
    data = [[1], [2, 3]]
    loader = Loader(data, 4, collate=lambda s, max_length: (s, max_length), capacity=4, lengths=len)
    assert list(loader) == [(data, 2)]
    data.append([4, 5, 6])
    assert len(loader) == 2 and list(loader) == [(data[:2], 3), (data[2:], 3)]


@pytest.mark.full(optimized=False)
def test_workers_follow_the_dataset():
    class Data:
        shift = 0

        def __init__(self):
            self.rows, self.db, self.loads = np.zeros((2, 2048)), None, 0

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            self.db, self.loads = self.db or sqlite3.connect(":memory:"), self.loads + 1
            return float(self.rows[index, -1]) + self.shift, self.loads, os.getpid()

    data = Data()
    with Loader(data, 1, collate=list, workers=2) as loader:
        epoch = lambda: list(zip(*(sample for (sample,) in loader), strict=True))
        values, loads, pids = epoch()
        assert values == (0, 0)
        assert epoch()[1] == (loads[0] + 1,) * 2  # Nothing was sent again.
        data.rows[1] = 5
        assert epoch()[::2] == [(0, 5), pids]
        Data.shift = 1
        assert epoch()[0] == (1, 6)
        data[0]
        data.rows, data.loader = np.ones((3, 2)), loader
        assert epoch()[0] == (2, 2, 2)
    data.db.close()


@pytest.mark.full(optimized=False)
def test_workers_draw_different_numbers(tmp_path, monkeypatch):
    (tmp_path / "seeded.py").write_text(
        "import random\nimport numpy as np\n"
        "rng = np.random.default_rng(0)\nnp.random.seed(0)\nrandom.seed(0)\n"
        "def draw():\n    return rng.random(), np.random.rand(), random.random()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    held = [np.random.default_rng(0), np.random.RandomState(0), random.Random(0)]
    held.append(np.random.Generator(np.random.Philox(0)))
    held[1].normal()  # It keeps the second of a pair.
    uniform, late, key = random.random, [], jax.random.key(0)

    def draw(index, rng):
        late[:] = late or [np.random.default_rng(0)]
        own = [held[1].normal(), held[0].spawn(1)[0].random(), *(g.random() for g in held + late)]
        fixed = jax.random.key_data(key).tolist()
        return [uniform(), rand(), *own, *__import__("seeded").draw()], fixed

    with Loader(range(4), 1, transform=draw, collate=list, workers=2) as loader:
        samples = [sample for _ in range(2) for (sample,) in loader]
        for column in zip(*(draws for draws, _ in samples), strict=True):
            assert len(set(column)) == 8
        assert [fixed for _, fixed in samples] == [[0, 0]] * 8


@pytest.mark.full(optimized=False)
def test_a_key_that_advances_is_refused():
    state = {"key": jax.random.key(0)}

    def draw(index, rng):
        state["key"] = jax.random.split(state["key"])[0]
        return index

    with (
        Loader(range(4), 1, transform=draw, workers=2) as loader,
        pytest.raises(RuntimeError, match="replaces a JAX key"),
    ):
        list(loader)
