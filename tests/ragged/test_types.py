"""Large integers, fills, labels, byte orders and edited layouts: right, or refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose

from structops import ragged
from structops.data import collate
from structops.ragged import Ragged

pytestmark = [pytest.mark.usefixtures("quick_compile"), pytest.mark.filterwarnings("error")]
T = 1_700_000_000


@pytest.mark.parametrize(
    "segments",
    [
        [np.int32(x) for x in ([T, T + 20], [T + 3, T, T + 1], [-T, T + 20], [-3, 1, 0])],
        [np.uint32(x) for x in ([2 * T + 20, 2 * T], [0, 2 * T])],
    ],
    ids=["int32", "uint32"],
)
def test_statistics_of_large_integers(segments):
    oracles = {"mean": np.mean, "var": np.var, "std": np.std, "logsumexp": scipy.special.logsumexp}

    @jax.jit
    def run(r):
        first = r.with_values(jnp.zeros(r.capacity, int))
        scattered = ragged.scatter(r, first, r, "mean")[:, 0]
        reduced = {name: getattr(ragged, name)(r) for name in oracles}
        return reduced, ragged.quantile(r, 0.5), scattered, ragged.softmax(r)

    reduced, medians, scattered, weights = run(Ragged.from_list(segments, capacity=12))
    exact = [x.astype(np.float64) for x in segments]
    for name, oracle in oracles.items():
        assert_allclose(reduced[name], list(map(oracle, exact)), rtol=1e-6, err_msg=name)
    assert_allclose(medians, list(map(np.median, exact)), rtol=1e-6)
    assert_allclose(scattered, list(map(np.mean, exact)), rtol=1e-6)
    for got, x in zip(weights, exact, strict=True):
        assert_allclose(got, scipy.special.softmax(x), rtol=1e-5)


@pytest.mark.parametrize(
    "total",
    [ragged.sum, ragged.prod, ragged.cumsum, lambda r: ragged.scatter(r, 0 * r.positions, r)],
)
def test_integers_that_would_wrap_are_refused(total):
    run = jax.jit(total)
    got = jax.tree.leaves(run(Ragged.from_list([[2**31 - 2, 1], [-5, 2]])))[0]
    assert got.max() >= 2**31 - 2
    with pytest.raises(RuntimeError, match="must fit its type, int32"):
        jax.block_until_ready(run(Ragged.from_list([[T, T], [-5, 2]])))


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [("u1", -100), ("i1", 200), ("i4", 2**40), ("i4", np.nan), ("i4", 0.5), ("?", -1), ("f2", 1e9)],
)
def test_a_fill_that_does_not_fit_is_refused(dtype, fill):
    samples = [np.ones(2, dtype), np.ones(1, dtype)]
    r = Ragged.from_list(samples)
    assert r.to_padded(0.0).tolist() == [[1, 1], [1, 0]] and r.to_padded(0.0).dtype == dtype
    with pytest.raises(ValueError, match="`fill_value` must fit"):
        r.to_padded(fill)
    with pytest.raises(ValueError, match="can't hold"):
        collate(samples, pad={"": fill})


def test_traced_fills_and_operands_that_do_not_fit():
    r, pad = Ragged.from_list([np.uint8([1, 2]), np.uint8([3])]), jax.jit(Ragged.to_padded)
    assert pad(r, 255).tolist() == [[1, 2], [3, 255]]
    with pytest.raises(RuntimeError, match="`fill_value` must fit"):
        pad(r, -100).block_until_ready()
    for compute in (lambda: r // 256, lambda: -100 + r):
        with pytest.raises(ValueError, match="must fit the type of the result, uint8"):
            compute()


def test_collated_values_that_jax_would_damage_are_refused():
    dates = collate([2_460_000 + np.arange(24) / 24], ragged="")
    assert dates[0].dtype == np.float64
    assert_allclose(ragged.max(dates.with_values(dates.values - 2_460_000)), [23 / 24])
    for r in (dates, collate([[5, 5 + 2**32]], ragged="")):
        for use in (ragged.std, lambda r: r - 1, Ragged.to_padded):
            with pytest.raises(ValueError, match="`values`"):
                use(r)


@pytest.mark.parametrize("dtype", [">f4", ">f8", ">i2", ">i8"])
def test_big_endian_arrays(dtype):
    x, n = np.array([1, 2, 3], dtype), np.array([2, 1], ">i4")
    for r in (
        Ragged.from_list([x[:2], x[2:]]),
        Ragged.from_lengths(x, n),
        Ragged(x, np.array([0, 0, 1], ">i8")),
        Ragged.from_padded(np.array([[1, 2], [3, 0]], dtype), n),
        Ragged.from_groups(x, np.array([4, 4, 7], dtype))[0],
        collate([x[:2], x[2:]], ragged=""),
    ):
        assert (r * x[:1].reshape(())).to_padded(x[:1]).tolist() == [[1, 2], [3, 1]]
    assert ragged.broadcast(x[:2], r).values.tolist() == [1, 1, 2]
    for batch in (collate([x, x]), collate([x, x], pad="").values, collate([x, x.astype("i2")])):
        assert batch.dtype.isnative and batch.tolist() == [[1, 2, 3]] * 2


def test_missing_labels_are_refused():
    pandas = pytest.importorskip("pandas")
    for labels in (
        [1.0, np.nan, np.nan],
        ["a", np.nan, "nan"],
        ["a", None, "b"],
        ["a", pandas.NA, "b"],
        np.array(["2020", "NaT", "NaT"], "M8[D]"),
        [pandas.Timestamp(0), pandas.NaT, pandas.NaT],
        np.ma.array([1, 2, 2], mask=[0, 1, 0]),
        np.array(["a", None, "b"], np.dtypes.StringDType(na_object=None)),
        pandas.Series([1, None, 2], dtype="Int64"),
        pandas.Series(["a", None, "b"], dtype="string"),
        pandas.Categorical(["a", None, "b"]),
    ):
        with pytest.raises(ValueError, match=r"`labels`.*missing.*index 1"):
            Ragged.from_groups([1, 2, 3], labels)
    for labels in ([1, "1", 2], [2**53, 2**53 + 1, 0.5]):
        with pytest.raises(TypeError, match="one type"):
            Ragged.from_groups([1, 2, 3], labels)
    for labels in (["nan", "a", "nan"], [2, 0.5, 2], pandas.Series(["b", "a", "b"])):
        assert Ragged.from_groups([1, 2, 3], labels)[0].values.tolist() == [2, 1, 3]


def test_spare_segments_affect_no_gradient():
    names = ["max", "min", "logsumexp", "sum", "prod", "mean", "var", "std"]
    functions = [getattr(ragged, name) for name in names]
    functions += [lambda r: ragged.top_k(r, 2)[0].sum(1), lambda r: ragged.quantile(r, 0.5)]

    def loss(w, values, r):
        terms = [(w[i] * f(r.with_values(values))) ** 2 for i, f in enumerate(functions)]
        return jnp.where(r.segment_mask, sum(terms), 0).sum() + (r.segment_mask * terms[0]).sum()

    segments = [np.array([-1.0, -2.0]), np.array([3.0, 5.0, 4.0])]
    r = Ragged.from_list(segments, capacity=7, num_segments=4)
    with jax.numpy_dtype_promotion("standard"):
        slopes, of_values = jax.jit(jax.grad(loss, (0, 1)))(jnp.ones(10), r.values, r)
    oracles = [np.max, np.min, scipy.special.logsumexp, np.sum, np.prod, np.mean, np.var, np.std]
    oracles += [lambda x: np.sort(x)[-2:].sum(), np.median]
    expected = np.array([2 * sum(f(x) ** 2 for x in segments) for f in oracles])
    assert_allclose(slopes, expected * ([2] + [1] * 9), rtol=1e-5)
    assert np.isfinite(of_values).all() and of_values[5:].tolist() == [0, 0]
    assert ragged.max(r, empty=-np.inf).tolist() == [-1, 5, -np.inf, -np.inf]


def test_an_edited_layout_is_refused():
    r = Ragged.from_list([[1.0, 2.0], [3.0, 4.0]])
    uses = (ragged.sum, Ragged.to_padded, Ragged.to_list, lambda r: r + 1, lambda r: r[:, 0])
    with jax.numpy_dtype_promotion("standard"):
        retyped = [lambda x: 2 * x, lambda x: x + 1, lambda x: x.astype(jnp.float16)]
        for edit in [*retyped, lambda x: x + x, lambda x: x[::-1], jnp.zeros_like]:
            edited = jax.tree.map(edit, r)
            assert "Ragged" in repr(edited)
            for use in uses:
                with pytest.raises(ValueError, match=r"edited.*is_leaf"):
                    use(edited)
        for edit in retyped:
            with pytest.raises(ValueError, match="edited"):
                jax.jit(lambda r, edit=edit: ragged.sum(jax.tree.map(edit, r)))(r)
    assert np.isnan(jax.jit(ragged.sum)(jax.tree.map(jnp.add, r, r))).all()
    assert ragged.sum(jax.tree.map(np.asarray, r)).tolist() == [3, 7]
