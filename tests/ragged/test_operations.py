import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from structops import ragged
from structops.ragged import Ragged
from tests.ragged.helpers import assert_segments, random_batch

inf, nan = np.inf, np.nan
BOUNDS = {"capacity": 400, "num_segments": 9, "max_length": 200}
# Each reduction's oracle, and its value on an empty segment.
REDUCTIONS = {
    "sum": (np.sum, 0),
    "prod": (np.prod, 1),
    "mean": (np.mean, 0),
    "var": (np.var, 0),
    "std": (np.std, 0),
    "max": (np.max, -inf),
    "min": (np.min, inf),
    "logsumexp": (scipy.special.logsumexp, -inf),
    "argmax": (np.argmax, -1),
    "argmin": (np.argmin, -1),
}
TRANSFORMS = {
    "softmax": scipy.special.softmax,
    "log_softmax": scipy.special.log_softmax,
    "cumsum": np.cumsum,
    "sort": np.sort,
}


def everything(r):
    results = {name: getattr(ragged, name)(r) for name in REDUCTIONS | TRANSFORMS}
    return results | {"quantile": ragged.quantile(r, [0, 0.3, 1]), "top_k": ragged.top_k(r, 3)}


@pytest.mark.full(optimized=False)
def test_against_a_loop_in_one_trace(rng, dtype):
    traces = []
    run = jax.jit(lambda r: traces.append(r) or everything(r))
    for trial in range(200):
        lengths = rng.choice([0, 1, 2, 5, 20], rng.integers(1, 9))
        lengths[rng.integers(len(lengths))] = rng.integers(201)
        arrays, r = random_batch(rng, lengths, (2,), dtype, **BOUNDS)
        got = run(r)
        if trial % 20:
            continue
        tol = 200 * np.finfo(dtype).eps
        arrays = [x.astype(np.float64) for x in arrays]
        padded = arrays + [np.zeros((0, 2))] * (9 - len(arrays))
        for name, (oracle, empty) in REDUCTIONS.items():
            expected = [oracle(x, axis=0) if len(x) else [empty] * 2 for x in padded]
            expected[len(arrays) :] = [[empty if np.isfinite(empty) else 0] * 2] * (9 - len(arrays))
            np.testing.assert_allclose(got[name], expected, rtol=tol, atol=tol, err_msg=name)
            assert name.startswith("arg") or got[name].dtype == dtype
        for name, oracle in TRANSFORMS.items():
            assert_segments(got[name], [oracle(x, axis=0) if len(x) else x for x in arrays], tol)
            assert got[name].dtype == dtype
        for i, x in enumerate(padded):
            expected = np.quantile(x, [0, 0.3, 1], axis=0) if len(x) else 0
            np.testing.assert_allclose(got["quantile"][i], expected, rtol=tol, atol=tol)
            order = np.argsort(-x, axis=0)[:3]
            values, indices = (np.asarray(part)[i] for part in got["top_k"])
            np.testing.assert_array_equal(indices[: len(x)], order)
            np.testing.assert_array_equal(values[: len(x)], np.take_along_axis(x, order, 0))
            fill = -inf if i < len(arrays) else 0
            assert np.all(indices[len(x) :] == -1) and np.all(values[len(x) :] == fill)
    assert len(traces) == 1


@pytest.mark.full(optimized=False)
def test_gradients_against_a_loop():
    arrays = [np.array([0.5, -2, 3]), np.zeros(0), np.array([2, 0, 4.0]), np.array([0, 1, 0.0])]
    r = Ragged.from_list(arrays, capacity=11, num_segments=5)
    oracles = {name: getattr(jnp, name) for name in ["sum", "prod", "mean", "var", "std", "max"]}
    oracles |= {name: getattr(jax.nn, name) for name in ["logsumexp", "softmax", "log_softmax"]}
    oracles |= {"min": jnp.min, "cumsum": jnp.cumsum, "sort": jnp.sort}

    def ours(values):
        results = everything(r.with_values(values))
        real = lambda x: x.values[:9] if isinstance(x, Ragged) else x[np.array([0, 2, 3])]
        return jax.tree.map(real, results | {"top_k": results["top_k"][0]}, is_leaf=is_ragged)

    def loop(values):
        rows = values[:9].reshape(3, 3)
        results = {name: jax.vmap(oracle)(rows).ravel() for name, oracle in oracles.items()}
        quantiles = jnp.quantile(rows, jnp.array([0, 0.3, 1]), axis=1).T
        return results | {"quantile": quantiles, "top_k": jax.lax.top_k(rows, 3)[0]}

    is_ragged = lambda x: isinstance(x, Ragged)
    floats = lambda values: {k: v for k, v in ours(values).items() if not k.startswith("arg")}
    values = np.append(np.concatenate(arrays), [nan, inf])
    got, expected = jax.jit(jax.jacrev(floats))(values), jax.jit(jax.jacrev(loop))(values)
    for name in expected:
        np.testing.assert_allclose(got[name], expected[name], atol=1e-5, err_msg=name)


@pytest.mark.full(optimized=False)
def test_finite_gradients_on_empty_constant_and_masked_segments():
    r = Ragged.from_list([[], [0.1] * 7, [-inf, -inf], [1.0, 2.0]], capacity=12)

    @jax.jit
    @jax.jacrev
    def gradients(values):
        s = r.with_values(values)
        finite = r.with_values(jnp.nan_to_num(values, neginf=0))
        return {
            "std": ragged.std(finite).sum(),
            "softmax": ragged.softmax(s).values[-2],
            "log_softmax": ragged.log_softmax(s).values.sum(),
            "logsumexp": ragged.logsumexp(s).sum(),
            "max": ragged.max(s)[3],
            "quantile": ragged.quantile(s, 0.5)[3],
        }

    got = gradients(r.values)
    for name, gradient in got.items():
        assert np.isfinite(gradient).all() and not gradient[7:9].any(), name
    assert not got["std"][:7].any()


@pytest.mark.full(optimized=False)
def test_special_values_stay_in_their_segment():
    r = Ragged.from_list([[-inf, -inf], [], [-inf, 3], [nan], [1, nan, inf], [2, 2]])
    got = jax.jit(everything)(r)
    np.testing.assert_allclose(got["logsumexp"], [-inf, -inf, 3, nan, nan, 2 + np.log(2)], 1e-6)
    np.testing.assert_array_equal(got["max"], [-inf, -inf, 3, nan, nan, 2])
    np.testing.assert_array_equal(got["quantile"][:, 1], [-inf, 0, -inf, nan, nan, 2])
    assert got["argmax"].tolist() == [0, -1, 1, 0, 1, 0]
    assert got["softmax"].values[:4].tolist() == [0, 0, 0, 1]
    assert got["top_k"][1][-1].tolist() == [0, 1, -1]
    for name, result in got.items():
        last = result[-1] if name != "top_k" else result[0][-1, :2]
        assert np.isfinite(last).all(), name


@pytest.mark.full(optimized=False)
def test_accumulation_is_wide_enough():
    ones = Ragged.from_list([np.ones(1024, jnp.bfloat16)])
    total, running = jax.jit(lambda r: (ragged.sum(r), ragged.cumsum(r).values[-1]))(ones)
    assert total == running == 1024 and total.dtype == running.dtype == jnp.bfloat16
    spread = lambda w: ragged.broadcast(w, ones).values.astype(float).sum()
    assert jax.jit(jax.grad(spread))(total[None]) == 1024
    got = jax.jit(everything)(Ragged.from_list([np.array([200, 200], np.uint8)]))
    assert (got["sum"], got["mean"], got["prod"], got["cumsum"][0][1]) == (400, 200, 40000, 400)
    assert ragged.sum(Ragged.from_list([[True, True], [False]])).tolist() == [2, 0]
    tenths = Ragged.from_list([np.full(10**6, 0.1, np.float32)])
    np.testing.assert_allclose(jax.jit(ragged.sum)(tenths), 1e5, rtol=1e-5)


def test_no_rounding_leaks_between_segments(rng):
    small = rng.normal(size=150)
    run = jax.jit(lambda r: (ragged.cumsum(r), ragged.sum(r), ragged.var(r)))
    first, second = (
        run(Ragged.from_list([before, small], **BOUNDS)) for before in ([], [1e18] * 77)
    )
    rtol = 0 if jax.default_backend() == "cpu" else 1e-6  # A GPU adds in no fixed order.
    for a, b in zip(first, second, strict=True):
        np.testing.assert_allclose(a[1], b[1], rtol)


@pytest.mark.full(optimized=False)
def test_program_size_does_not_grow_with_the_segments():
    def size(n):
        r = Ragged.from_lengths(np.ones((4 * n, 2)), [4] * n)
        fn = lambda r: (everything(r), ragged.attention(r, r, r))
        return jax.jit(fn).lower(r).as_text().count("stablehlo.")

    assert size(1000) <= size(10)


@pytest.mark.parametrize("arrays", [[], [[], []]])
def test_batches_with_no_slots(arrays):
    got = jax.jit(everything)(Ragged.from_list(arrays))
    for name, (_, empty) in REDUCTIONS.items():
        assert got[name].tolist() == [empty] * len(arrays)


def test_images_reduce_over_all_their_ragged_axes(rng):
    images = [rng.normal(size=shape) for shape in [(2, 3, 4), (5, 1, 4)]]
    r = Ragged.from_list(images, capacity=12)
    means, weights = jax.jit(lambda r: (ragged.mean(r), ragged.softmax(r)))(r)
    np.testing.assert_allclose(means, [x.mean((0, 1)) for x in images], atol=1e-6)
    assert_segments(weights, [scipy.special.softmax(x, (0, 1)) for x in images])
    assert_segments(jax.jit(ragged.concatenate)([r, r]), images * 2)


def test_concatenate_broadcast_and_descending_sort(rng):
    first, a = random_batch(rng, [2, 0], capacity=5, num_segments=4)
    second, b = random_batch(rng, [0, 3], capacity=4)
    joined = jax.jit(ragged.concatenate)([a, b])
    assert_segments(joined, first + second)
    assert joined.segment_ids.tolist() == [0, 0, 3, 3, 3, 6, 6, 6, 6]
    assert_segments(ragged.broadcast([1, nan, 2, 3, nan, nan], joined), [[1, 1], [], [], [3] * 3])
    descending = jax.jit(lambda r: ragged.sort(r, descending=True))(joined)
    assert_segments(descending, [-np.sort(-x) for x in first + second])


@pytest.mark.parametrize(
    ("shape", "padding", "dilation"),
    [((3,), "same", 1), ((4, 2), "same", 1), ((3, 2, 5), "causal", 2)],
)
def test_convolve(shape, padding, dilation, rng):
    arrays, r = random_batch(rng, [1, 0, 7, 2], (2,), capacity=12)
    weights = rng.normal(size=shape)
    taps = weights if len(shape) == 3 else [w * np.eye(2) for w in weights]
    span = (shape[0] - 1) * dilation
    left = span if padding == "causal" else span // 2

    def loop(x):
        padded = np.pad(x, [(left, span - left), (0, 0)])
        return sum(padded[j * dilation :][: len(x)] @ w for j, w in enumerate(taps))

    run = jax.jit(lambda w: ragged.convolve(r, w, padding=padding, dilation=dilation))
    assert_segments(run(weights), [loop(x) for x in arrays])
    assert np.isfinite(jax.grad(lambda w: run(w).values.sum())(weights)).all()


@pytest.mark.parametrize("reverse", [False, True])
def test_scan_and_its_gradient(reverse, rng, x64):
    @jax.jit
    def run(w, init, r):
        def loss(w):
            step = lambda h, x: (jnp.tanh(w * h + x), {"y": w * jnp.log(h**2 + x**2)})
            last, ys = ragged.scan(step, init, r, reverse=reverse, init_per_segment=True)
            return last.sum() + ys["y"].values.sum(), (last, ys["y"])

        return jax.grad(loss, has_aux=True)(w)

    def loop(w, init, arrays):
        last, ys = init.copy(), []
        for i, xs in enumerate(arrays):
            ys.append(np.zeros(len(xs)))
            for t in range(len(xs))[:: -1 if reverse else 1]:
                ys[i][t] = w * np.log(last[i] ** 2 + xs[t] ** 2)
                last[i] = np.tanh(w * last[i] + xs[t])
        return last.sum() + np.concatenate(ys).sum(), last, ys

    for lengths in [[0, 0], [4] * 10, *rng.integers(0, 5, (10, 10))]:
        bounds = {"capacity": 40, "num_segments": 11, "max_length": 4}
        arrays, r = random_batch(rng, lengths, dtype=np.float64, **bounds)
        init = rng.normal(size=11)
        gradient, (last, ys) = run(0.7, init, r)
        np.testing.assert_allclose(last, loop(0.7, init, arrays)[1], atol=1e-12)
        assert_segments(ys, loop(0.7, init, arrays)[2], 1e-12)
        slope = (loop(0.7 + 1e-6, init, arrays)[0] - loop(0.7 - 1e-6, init, arrays)[0]) / 2e-6
        np.testing.assert_allclose(gradient, slope, atol=1e-6)


def test_scan_promotes_a_python_number():
    last, _ = ragged.scan(lambda c, x: (c + x, None), 0, Ragged.from_list([[0.5, 1], []]))
    assert last.tolist() == [1.5, 0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: ragged.sum(r.values), "must be a Ragged"),
        (lambda r: jax.vmap(ragged.sum)(r), "never over the segments"),
        (lambda r: ragged.broadcast([1.0], r), "one row for each of the 2"),
        (lambda r: ragged.quantile(r, 1.5), r"\[0, 1\], got 1.5"),
        (lambda r: ragged.top_k(r, -1), "`k` must be at least 0"),
        (lambda r: ragged.convolve(r, np.ones((2, 2))), "`weights` must be"),
        (lambda r: ragged.convolve(r, [1], padding="valid"), "`padding`"),
        (lambda r: ragged.concatenate([r, r.map(jnp.atleast_1d)]), "element shape"),
        (lambda r: ragged.scan(lambda c, x: c, 0, r), "must return"),
        (lambda r: ragged.scan(lambda c, x: (c, x), 0, r, init_per_segment=True), "2 rows"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(Ragged.from_list([[1.0], [2.0]]))
