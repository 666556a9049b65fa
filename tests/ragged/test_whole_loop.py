"""The loop over whole segments, as it is built for a CPU and for an accelerator."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import structops as so
from structops.ragged import _whole_loop
from structops.ragged._tile_loop import By
from structops.ragged._tiles import over_tiles

pytestmark = pytest.mark.usefixtures("quick_compile")

HEIGHTS, WIDTHS = [3, 0, 7, 1, 2, 4, 2, 8, 2, 1], [5, 2, 9, 0, 1, 4, 7, 3, 2, 1]


@pytest.fixture(params=["cpu", "cpu, a loop for each size", "accelerator"])
def platform(request, monkeypatch):
    if request.param == "accelerator":
        run = _whole_loop.WholeTiling.run
        monkeypatch.setattr(_whole_loop.WholeTiling, "run", lambda t, _, *x: run(t, False, *x))
        monkeypatch.setattr(_whole_loop, "_ACCELERATOR_AREA", 12)
    elif request.param != "cpu":
        monkeypatch.setattr(_whole_loop, "_SHARED_WINDOWS", 0)


def test_every_kind_of_window_and_its_gradient(platform, rng):
    a, b = (rng.normal(size=sum(n)).astype("f") for n in (HEIGHTS, WIDTHS))
    weights = rng.normal(size=len(HEIGHTS)).astype("f")
    layouts = so.Ragged.from_lengths(a, HEIGHTS), so.Ragged.from_lengths(b, WIDTHS)

    def task(tile, a, b, weight, scale):
        entries = jnp.where(tile.mask, scale * weight * jnp.cos(a[:, None] - b[None]), 0)
        total = entries.sum()
        return [entries.sum(1), entries.sum(0), total, total, jnp.outer(entries.sum(1), a)]

    def sums(scale):
        inputs = [(By.ROW, a), (By.COLUMN, b), (By.SEGMENT, weights), (By.NOTHING, scale)]
        outputs = [By.ROW, By.COLUMN, By.SEGMENT, By.NOTHING, By.SQUARE]
        found = over_tiles(task, layouts, inputs, outputs, (2, 4, 8), whole=True)
        return found[3], found

    slope, found = jax.jit(jax.grad(sums, has_aux=True))(2.0)
    xs, ys = np.split(a, np.cumsum(HEIGHTS)[:-1]), np.split(b, np.cumsum(WIDTHS)[:-1])
    blocks = [2 * w * np.cos(x[:, None] - y) for w, x, y in zip(weights, xs, ys, strict=True)]
    totals = [block.sum() for block in blocks]
    squares = [
        np.outer(m.sum(1), np.pad(x, (0, 8 - len(x)))) for m, x in zip(blocks, xs, strict=True)
    ]
    expected = [
        *(np.concatenate([block.sum(axis) for block in blocks]) for axis in (1, 0)),
        totals,
        sum(totals),
        np.concatenate([*squares, np.zeros((8, 8))]),
    ]
    for ours, theirs in zip([*found, 2 * slope], [*expected, sum(totals)], strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_an_accelerator_factorises_many_segments_in_a_step():
    x = so.Ragged.from_lengths(np.ones((2000, 2), "f"), [2] * 1000, max_length=8)
    logdet = lambda x: so.logdet(so.Kernel(so.kernels.RBF(), x).add_diagonal(1.0), throw=False)
    text = jax.jit(logdet).trace(x).lower(lowering_platforms=("tpu",)).as_text()
    assert any("cholesky" in line and "1000x8x8" in line for line in text.splitlines())
