"""Input that a narrower type would damage is right, or refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import structops as so
from structops.ragged import Ragged

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.usefixtures("quick_compile")]

JULIAN = 2459000.5 + np.arange(200) / 48
RBF, TREND = so.kernels.RBF(), so.kernels.Linear()
closing_over = lambda v: so.Function(lambda u: u * v, (len(v), len(v)))

TAKERS = {
    "x": lambda v: so.Kernel(TREND, v).T[1:, 1:],
    "y": lambda v: so.Kernel(TREND, jnp.zeros(2), v),
    "column": lambda v: so.Kernel(TREND, np.c_[np.arange(len(v)), v]),
    "list": lambda v: so.Kernel(TREND, v.tolist()),
    "series": lambda v: so.Kernel(TREND, pd.Series(v)),
    "jit": lambda v: jax.eval_shape(lambda: so.Kernel(TREND, v)),
    "low rank": lambda v: so.LowRank(np.c_[np.ones(len(v)), v]),
    "diagonal": so.Diagonal,
    "toeplitz": so.Toeplitz,
    "right-hand side": lambda v: jax.eval_shape(lambda: so.solve(so.Identity(len(v)), v)),
    "sparse": lambda v: so.Sparse(v, np.arange(len(v)), np.arange(len(v)), (len(v), len(v))),
    "scipy": lambda v: so.interop.from_scipy(scipy.sparse.diags_array(v.astype(float))),
    "banded": lambda v: so.Banded(pd.DataFrame([v]), [0]),
    "closure": lambda v: closing_over(v.astype(float)),
    "fields": lambda v: so.Kernel(lambda a, b: a["t"] * b["u"], {"t": v, "u": pd.Series(v)}),
    "normal": lambda v: so.stochastic.Normal(pd.Series(v), 1.0),
    "series on the left": lambda v: jax.eval_shape(lambda: pd.Series(v) * so.Identity(len(v))),
    "ragged operand": lambda v: pd.Series(v) * Ragged.from_lengths(jnp.ones((1, len(v))), [1]),
    "from_list": lambda v: Ragged.from_list([v[:50], v[50:]], capacity=len(v) + 9),
    "from_lengths": lambda v: Ragged.from_lengths(v, [len(v)]),
    "from_padded": lambda v: Ragged.from_padded([v, 0 * v], [len(v), 0]),
}


@pytest.mark.parametrize("take", TAKERS.values(), ids=TAKERS)
def test_julian_dates_are_refused_and_ordinary_data_never(take, rng):
    with pytest.raises(ValueError, match=r"Subtract an origin.*jax_enable_x64"):
        take(JULIAN)
    near_one = 1 + np.arange(200) * 1e-12
    for ordinary in (
        JULIAN - 2459000,
        rng.uniform(1990, 2020, 200),
        near_one,
        near_one.astype(">f8"),
    ):
        take(ordinary)
    with jax.enable_x64(True):
        take(JULIAN)


def test_chance_collisions_and_tiny_entries_are_ordinary(rng):
    x = np.linspace(0, 30, 60)
    so.Dense(np.exp(-((x[:, None] - x) ** 2))).add_diagonal(np.float64(1e-300))
    so.Kernel(RBF, rng.uniform(size=10**6))
    so.Kernel(RBF, rng.normal(size=(2, 5000)))
    so.Kernel(RBF, np.r_[0.1 + 0.2, 0.3, np.nan, np.inf])
    Ragged.from_list([np.tanh(np.linspace(0, 14, 500))])


def test_other_damage(rng):
    for build, cause in [
        (lambda: Ragged.from_list([2459000.5 + rng.uniform(0, 3000, 200)]), "move by"),
        (lambda: so.Diagonal(1_700_000_000 + np.arange(50)), "merge"),
        (lambda: so.Diagonal(np.array([1e-60, 1e-50])), "range"),
        (lambda: so.Kernel(RBF, np.array([0, 1e60])), "range"),
        (lambda: 1e60 * so.Identity(2), "range"),
    ]:
        with pytest.raises(ValueError, match=cause):
            build()


def test_wide_integers_become_the_right_floats():
    values = np.array([1, 3]) * 2**40
    found = so.Diagonal(values).d
    assert found.weak_type and found.tolist() == values.tolist()
    assert (so.Identity(2) @ values).tolist() == values.tolist()
    assert so.Identity(1).add_diagonal(2**40).diagonal().tolist() == [2**40]


@pytest.mark.parametrize("dtype", [">f4", ">f8", ">i2"])
def test_either_byte_order(dtype):
    v = np.array([1, 2, 4], dtype)
    np.testing.assert_allclose(so.solve(so.Diagonal(v), v), np.ones(3))
    np.testing.assert_array_equal(so.Dense([v, v]).a, [v, v])
    k, expected = so.kernels.RBF(v[1:2]), np.exp(-np.array([0, 1, 9]) / 8)
    np.testing.assert_allclose(so.Kernel(k, v).to_dense()[0], expected, rtol=1e-6)
    np.testing.assert_allclose(k(v[:1], v[2:]), expected[2], rtol=1e-6)


def test_pandas_objects_are_arrays():
    table = pd.DataFrame({"a": [0.5, 1.0], "b": [True, False], "c": pd.array([1, 3], "Int64")})
    x, scales = np.array([[0.5, 1, 1], [1, 0, 3]]), np.array([1.0, 2.0, 3.0])
    op = so.Kernel(so.kernels.RBF(pd.Series(scales)), table)
    off = np.exp(-np.sum(((x[0] - x[1]) / scales) ** 2) / 2)
    np.testing.assert_allclose(op @ table["a"], [0.5 + off, 0.5 * off + 1], rtol=1e-6)
    np.testing.assert_array_equal(so.Dense(table).a, x)
    np.testing.assert_array_equal(Ragged.from_list([table, table[:1]]).values, x[[0, 1, 0]])
    np.testing.assert_array_equal(Ragged.from_groups(table, ["q", "p"])[0].values, x[::-1])
    np.testing.assert_array_equal((table + so.Dense(x)).to_dense(), 2 * x)
    np.testing.assert_array_equal((Ragged.from_list([x]) @ pd.Series(scales)).values, x @ scales)
    for gaps in (pd.Series([1, None], dtype="Int64"), np.ma.array([1, 2], mask=[0, 1])):
        np.testing.assert_array_equal(so.Diagonal(gaps).d, [1, np.nan])
    dates, zoned = (pd.date_range("2020", periods=3, tz=zone) for zone in (None, "UTC"))
    for times in (dates, dates.to_numpy(), pd.Series(zoned), table.assign(t=dates[:2])):
        with pytest.raises(TypeError, match="from an origin"):
            so.Kernel(RBF, times)


def test_measurements_and_covariances_are_no_dates(rng):
    for values in (101325 + 5 * rng.normal(size=1000), 30000 + rng.normal(size=50_000).cumsum()):
        assert np.array_equal(so.Ragged.from_list([values]).values, values.astype("f"))
    a = 1e4 * np.exp(-(np.subtract.outer(range(10), range(10)) ** 2) / 2e6)
    assert np.array_equal(so.Dense(a).to_dense(), a.astype("f"))
