"""Points that JAX's types cannot hold as they are give the right entries, or are refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import structops as so
from structops.kernels import RBF, Linear, Matern32, Periodic

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.usefixtures("quick_compile")]

HOURS, SECONDS = 2459000.5 + np.arange(12) / 24, 1_700_000_000 + 10 * np.arange(12)
EXPECTED = np.exp(-(np.subtract.outer(np.arange(12), np.arange(12)) ** 2) / 2)
RESOLVES = r"kernel resolves.*Subtract an origin.*jax_enable_x64"
squared = lambda a, b: jnp.sum((a - b) ** 2)


def minutes_apart(rng):
    starts = 1.7e9 + np.sort(rng.uniform(0, 3.15e7, 100))
    return np.c_[starts, starts + 60].ravel()


@pytest.mark.parametrize(
    ("times", "unit"),
    [
        (HOURS, 1 / 24),
        (pd.Series(HOURS), 1 / 24),
        (SECONDS, 10.0),
        (SECONDS.astype(float), 10.0),
        (SECONDS.astype(np.uint32), 10.0),
        (1000 * SECONDS, 1e4),
    ],
)
def test_a_kernel_of_differences_counts_dates_from_their_middle(times, unit):
    for k in (RBF(unit), lambda a, b: RBF(unit)(a, b)):
        assert_allclose(so.Kernel(k, times).to_dense(), EXPECTED, atol=1e-5)
    assert_allclose(so.Kernel(RBF(unit), times[:2], times).to_dense(), EXPECTED[:2], atol=1e-5)


def test_fields_features_batches_and_single_points():
    k = lambda a, b: jnp.where(a["id"] == b["id"], RBF(1 / 24)(a["t"], b["t"]), a["w"] * b["w"])
    fields = {"t": HOURS, "id": np.full(12, 2**40), "w": np.arange(12.0)}
    assert_allclose(so.Kernel(k, fields).to_dense(), EXPECTED, atol=1e-5)
    batch = np.stack([np.c_[HOURS + day, np.ones(12)] for day in (0, 1)])
    assert_allclose(so.Kernel(RBF([1 / 24, 1]), batch).to_dense(), [EXPECTED] * 2, atol=1e-5)
    assert_allclose([RBF(1 / 24)(*HOURS[:2]), RBF(10.0)(*SECONDS[:2])], EXPECTED[0, 1], atol=1e-5)


def test_traced_integers():
    dense = jax.jit(lambda k, t: so.Kernel(k, t).to_dense())
    assert_allclose(dense(RBF(10.0), SECONDS), EXPECTED, atol=1e-5)
    with pytest.raises(RuntimeError, match=RESOLVES):
        dense(RBF(10.0) + Linear(), SECONDS).block_until_ready()


def test_the_refusal_follows_what_the_kernel_resolves(rng):
    t = minutes_apart(rng)
    fine = RBF(60.0), RBF(1e6) + 1e-3 * Matern32(60.0), lambda a, b: jnp.exp(-abs(a - b) / 60)
    for k in fine:
        for times in (t, t - t[0]):
            with pytest.raises(ValueError, match=RESOLVES):
                so.Kernel(k, times)
    entry = jax.jit(lambda scale: so.Kernel(RBF(scale), t - t[0]).to_dense()[-1, -3])
    assert_allclose(entry(1e5), np.exp(-(((t[-1] - t[-3]) / 1e5) ** 2) / 2), atol=1e-4)
    with pytest.raises(RuntimeError, match=RESOLVES):
        entry(60.0).block_until_ready()
    days = 2459000.5 + rng.uniform(0, 3000, 200)
    so.Kernel(RBF(300.0) + Linear(), days)
    for k, x, y in [
        (Periodic(period=0.7) + Linear(), days, None),
        (Periodic(period=0.01), days - 2459000, None),
        (RBF(1 / 24), HOURS, jnp.asarray(HOURS)),
        (lambda a, b: jnp.cos(9 * a) * jnp.cos(9 * b), days, None),
    ]:
        with pytest.raises(ValueError, match=RESOLVES):
            so.Kernel(k, x, y)


def test_ordinary_points_stay_as_they_are_and_add_no_check(rng):
    for x in (rng.normal(size=500), 1990 + np.arange(300) / 12, rng.uniform(size=(10**5, 2))):
        assert_array_equal(so.Kernel(RBF(0.1), x).x, x.astype(np.float32))
        assert not jax.make_jaxpr(lambda scale, x=x: so.Kernel(RBF(scale), x))(1.0).effects
    assert_array_equal(so.Kernel(RBF(1e-9), np.linspace(0, 1, 12)).to_dense(), np.eye(12))


def test_narrow_integers_are_widened():
    pixels, expected = np.array([0, 16, 200], np.uint8), [0, 256, 40_000]
    for k in (squared, jax.checkpoint(squared), lambda a, b: 4 * (a // 2 - b // 2) ** 2):
        assert_array_equal(so.Kernel(k, pixels).to_dense()[0], expected)
    assert_array_equal(jax.jit(lambda x: so.Kernel(squared, x).to_dense())(pixels)[0], expected)
    assert_array_equal(so.Kernel(jnp.multiply, pixels, pixels[1:2]).to_dense().T, [[0, 256, 3200]])
    table = jnp.eye(256)
    assert so.Kernel(lambda a, b: table[a, b], pixels).x.dtype == np.uint8


def test_integers_that_cannot_be_held_are_refused():
    for k in (RBF(), lambda a, b: jnp.where(a == b, 1.0, 0.0)):
        with pytest.raises(ValueError, match="4294967301, which does not fit int32"):
            so.Kernel(k, np.array([5, 5 + 2**32]))
    with pytest.raises(ValueError, match=r"wraps around.*astype"):
        so.Kernel(squared, np.array([0, 50_000]))


def test_fields_must_come_in_a_dict():
    times, table = np.linspace(0, 1, 5), pd.DataFrame({"a": [0.0, 1], "b": [2.0, 3]})
    for x in ((times, np.arange(5)), (times, times), [times, np.arange(5)], [table.a, table.b]):
        with pytest.raises(TypeError, match="pass a dict"):
            so.Kernel(RBF(), x)
    assert so.Kernel(RBF(), [times, times]).shape == so.Kernel(RBF(), ((0, 1), (2, 3))).shape


def test_tables_are_matched_by_name():
    table = pd.DataFrame({"a": [0.0, 1], "b": [5.0, 3]})
    other = table.assign(c=9.0)[["b", "c", "a"]]
    assert_array_equal(so.Kernel(RBF(), table, other).y, table)
    assert_array_equal(so.Kernel(lambda a, b: 0.0, {"x": table}, {"x": other}).y["x"], table)
    with pytest.raises(ValueError, match=r"y must have the columns of x, \['a', 'b'\]"):
        so.Kernel(RBF(), table, other[["b", "c"]])


@pytest.mark.full(optimized=False)
def test_long_sums_stay_shallow():
    k = RBF(1.0)
    for i in range(2, 501):
        k += RBF(float(i))
    assert_array_equal(jax.tree.leaves(k)[::2], np.arange(1, 501))
    assert_allclose(k(0.0, 9.0), np.exp(-40.5 / np.arange(1, 501) ** 2).sum(), rtol=1e-5)
    with pytest.raises(ValueError, match="may alternate 64 deep"):
        k = RBF()
        for _ in range(100):
            k = (k + RBF()) * RBF()
