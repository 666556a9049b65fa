"""Every method of a process, on each route that its covariance can take."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import structops as so
from tests.gp import oracle

pytestmark = pytest.mark.usefixtures("quick_compile")
full = pytest.mark.full(optimized=False)
KEY = jax.random.key(0)

ROUTES = {
    "dense": (oracle.MATERN, (30, 2), None),
    "filter": (oracle.MATERN, (300,), None),
    "trend": (oracle.TREND, (300,), None),
    "low rank": (oracle.LINEAR, (100, 2), None),
    "cg": (oracle.MATERN, (120, 2), so.CG(rtol=1e-10, rank=20)),
}


def problem(rng, shape, masked):
    x, new = rng.uniform(0, 5, shape), rng.uniform(0, 5, (7, *shape[1:]))
    y, noise = rng.normal(size=len(x)), rng.uniform(0.1, 0.3, len(x))
    mask = rng.random(len(x)) < (0.7 if masked else 1)
    mask[0] = not masked
    hidden = [a.copy() for a in (x, y, noise)]
    for a in hidden:
        a[~mask] = np.nan
    return (x[mask], y[mask], noise[mask]), hidden, mask, new


@pytest.mark.parametrize(
    ("route", "masked"),
    [
        ("dense", True),
        *(pytest.param(route, True, marks=full) for route in list(ROUTES)[1:]),
        pytest.param("dense", False, marks=pytest.mark.full),
    ],
)
def test_methods_match_the_textbook(route, masked, rng, x64):
    (k, formula), shape, solver = ROUTES[route]
    (x, y, noise), (all_x, all_y, all_noise), mask, new = problem(rng, shape, masked)
    want = oracle.exact(formula, x, noise, y, new, 0.5)
    gp = so.GaussianProcess(k, all_x, all_noise, 0.5, mask if masked else None, solver=solver)
    if solver is None:
        assert_allclose(gp.log_prob(all_y), want.log_prob, 1e-10)
    else:
        assert_allclose(gp.log_prob(all_y, KEY), want.log_prob, 0.03)
    posterior = gp.condition(all_y)
    assert_allclose(posterior.mean(new), want.mean, atol=1e-8)
    assert_allclose(posterior.variance(new), want.variance, 1e-7)
    covariance = posterior.covariance(new)
    assert covariance.is_psd
    assert_allclose(covariance.to_dense(), want.covariance, atol=1e-8)
    assert_allclose(covariance @ np.ones(7), want.covariance.sum(1), atol=1e-8)
    mean, variance = map(np.asarray, posterior.leave_one_out())
    assert_allclose(
        [mean[mask][:3], variance[mask][:3]],
        oracle.left_out(formula, x, noise, y, range(3), 0.5),
        1e-6,
    )
    assert np.all(mean[~mask] == 0) and np.all(variance[~mask] == 1)
    oracle.assert_distributed(posterior.sample(new, KEY, (1000,)), want.mean, want.covariance)
    draws = np.asarray(gp.sample(KEY, (1000,)))
    oracle.assert_distributed(draws[:, mask], 0.5, oracle.noisy(formula, x, noise))
    assert not draws[:, ~mask].any()


@full
@pytest.mark.parametrize("shape", [(30, 2), (300,)], ids=["dense", "filter"])
def test_gradients_reach_everything_but_masked_points(shape, rng, x64):
    (x, y, noise), hidden, mask, new = problem(rng, shape, True)

    def ours(all_x, all_y, all_noise, new, mask):
        gp = so.GaussianProcess(oracle.MATERN[0], all_x, all_noise, mask=mask)
        posterior = gp.condition(all_y)
        return gp.log_prob(all_y) + jnp.sum(posterior.mean(new) + 9 * posterior.variance(new))

    def theirs(x, y, noise, new):
        found = oracle.exact(oracle.matern, x, noise, y, new)
        return found.log_prob + np.sum(found.mean + 9 * found.variance)

    *gradients, by_new = map(np.asarray, jax.jit(jax.grad(ours, (0, 1, 2, 3)))(*hidden, new, mask))
    assert not any(g[~mask].any() for g in gradients)
    args = [x, y, noise, new]
    for i, gradient in enumerate([*(g[mask] for g in gradients), by_new]):
        step = 1e-6 * rng.normal(size=gradient.shape)
        up, down = (theirs(*args[:i], args[i] + s * step, *args[i + 1 :]) for s in (1, -1))
        assert_allclose(np.vdot(gradient, step), (up - down) / 2, 1e-5)


@full
@pytest.mark.parametrize("route", ["dense", "filter"])
def test_the_gradient_of_a_sample_moves_its_mean_and_its_variance(route, rng, x64):
    (k, formula), shape, _ = ROUTES[route]
    (x, y, noise), _, _, new = problem(rng, shape, False)
    count, new = 4000, new[:3]

    def ours(p):
        posterior = so.GaussianProcess(p[0] * k, x, p[1] * noise).condition(y)
        draws = posterior.sample(p[2] * new, KEY, (count,))
        return jnp.concatenate([draws.mean(0), draws.var(0)])

    def theirs(p):
        found = oracle.exact(lambda a, b: p[0] * formula(a, b), x, p[1] * noise, y, p[2] * new)
        return np.concatenate([found.mean, found.variance])

    at, step = np.ones(3), np.array([0.5, -1.0, 0.01])
    both = jax.jit(lambda p: jax.jvp(ours, (p,), (step,)))
    slope = lambda fn: (fn(at + 1e-3 * step) - fn(at - 1e-3 * step)) / 2e-3
    found = both(at)[1]
    assert_allclose(found, slope(lambda p: both(p)[0]), 1e-4, 1e-7)
    variance = theirs(at)[3:]
    errors = (found - slope(theirs)) / np.concatenate([np.sqrt(variance), variance])
    assert_allclose(errors, 0, atol=10 / np.sqrt(count))


@full
@pytest.mark.parametrize("kind", ["trend", "ragged"])
def test_a_series_with_little_noise_keeps_its_digits_in_float32(kind, rng):
    t, new = rng.uniform(0, 2, 1000).astype("f"), rng.uniform(-0.5, 2.5, 50).astype("f")
    y, noise = (np.sin(t) + 0.003 * rng.normal(size=len(t))).astype("f"), np.float32(1e-5)
    k, formula = oracle.TREND if kind == "trend" else oracle.MATERN
    pack = lambda a: so.Ragged.from_lengths(a, [0, len(a)]) if kind == "ragged" else a

    @jax.jit
    def results():
        gp = so.GaussianProcess(k, pack(t), noise)
        posterior = gp.condition(pack(y))
        found = posterior.mean(pack(new)), posterior.variance(pack(new))
        return [getattr(a, "values", a) for a in (*found, so.solve(gp.covariance, pack(y)))]

    (mean, variance, weights), want = results(), oracle.exact(formula, t, noise, y, new)
    assert_allclose((mean - want.mean) / np.sqrt(want.variance), 0, atol=0.1)
    assert_allclose(variance, want.variance, 0.02)
    residual = oracle.noisy(formula, t, noise) @ np.asarray(weights) - y
    assert np.linalg.norm(residual) < 2e-3 * np.linalg.norm(y)


@full
def test_the_covariance_of_a_series_loses_no_digits_to_its_trend(rng):
    t, new = (rng.uniform(2000, 2020, size).astype("f") for size in (300, 12))
    (k, formula), y = oracle.TREND, np.sin(t)

    @jax.jit
    def results():
        op = so.GaussianProcess(k, t, 0.01).condition(y).covariance(new)
        return op.to_dense(), op @ jnp.eye(len(new))

    want = oracle.exact(formula, t, 0.01, y, new)
    for found in results():
        assert_allclose(np.asarray(found), want.covariance, atol=1e-3 * want.variance.min())


@pytest.mark.parametrize("method", ["mean", pytest.param("variance", marks=full)])
def test_export_with_a_symbolic_number_of_new_points(method, rng):
    x, y = rng.normal(size=(2, 9, 2)).astype("f"), rng.normal(size=9).astype("f")
    posterior = jax.jit(lambda: so.GaussianProcess(oracle.RBF[0], x, 0.1).condition(y))()
    export = lambda fn: jax.export.export(jax.jit(so.unchecked(fn)))(
        jax.ShapeDtypeStruct(jax.export.symbolic_shape("m, 2"), np.float32)
    )
    new = rng.normal(size=(300, 2)).astype("f")
    want = [getattr(oracle.exact(oracle.RBF[1], points, 0.1, y, new), method) for points in x]
    assert_allclose(export(getattr(posterior, method)).call(new), want, atol=1e-4)
    for refused in posterior.covariance, lambda new: posterior.sample(new, KEY):
        with pytest.raises(NotImplementedError, match="new must have a fixed size"):
            export(refused)


@pytest.mark.parametrize(
    ("kernel", "lengths"),
    [
        pytest.param(oracle.RBF, [9, 0, 1, 14], marks=full, id="dense"),
        pytest.param(oracle.MATERN, [260, 0, 1, 40], marks=full, id="filter"),
    ],
)
def test_ragged_points_give_a_process_for_each_segment(kernel, lengths, rng, x64):
    k, formula = kernel
    xs, ys = ([rng.uniform(0, 5, n) for n in lengths] for _ in range(2))
    masks, news = (
        [rng.random(n) < 0.8 for n in lengths],
        [rng.uniform(0, 5, m) for m in (3, 2, 0, 5)],
    )
    pack = lambda parts: so.Ragged.from_list(parts, capacity=sum(map(len, parts)) + 3)
    holed = lambda parts: pack([np.where(m, a, np.nan) for m, a in zip(masks, parts, strict=True)])
    gp, new = so.GaussianProcess(k, holed(xs), 0.2, 1.0, pack(masks)), pack(news)
    posterior = gp.condition(holed(ys))
    log_prob, covariance = gp.log_prob(holed(ys)), posterior.covariance(new)
    results = posterior.mean(new), posterior.variance(new), posterior.sample(new, KEY, (1000,))
    near = posterior.mean(new, neighbors=300)
    left_out, prior = posterior.leave_one_out(), gp.sample(KEY, (1000,))
    for i, mask in enumerate(masks):
        x, y = xs[i][mask], ys[i][mask]
        want = oracle.exact(formula, x, 0.2, y, news[i], 1.0)
        assert_allclose(log_prob[i], want.log_prob, 1e-10, 1e-12)
        if len(news[i]):
            mean, variance, draws = (r[i] for r in results)
            assert_allclose([mean, near[i], variance], [want.mean, want.mean, want.variance], 1e-8)
            assert_allclose(covariance[i].to_dense(), want.covariance, atol=1e-9)
            oracle.assert_distributed(draws.T, want.mean, want.covariance)
        if len(x) > 1:
            found = [np.asarray(r[i])[mask][:2] for r in left_out]
            assert_allclose(found, oracle.left_out(formula, x, 0.2, y, range(2), 1.0), 1e-8)
            oracle.assert_distributed(prior[i][mask].T, 1.0, oracle.noisy(formula, x, 0.2))


@pytest.mark.full(optimized=False)
def test_batches_broadcast(rng, x64):
    x, y, new = rng.normal(size=(3, 9, 2)), rng.normal(size=(2, 1, 9)), rng.normal(size=(4, 2))
    noise = np.array([[0.1], [0.2], [0.3]])
    gp = so.GaussianProcess(oracle.MATERN[0], x, noise)
    posterior = gp.condition(y)
    found = gp.log_prob(y), posterior.mean(new), posterior.variance(new)
    assert gp.covariance.shape == (3, 9, 9)
    for i, j in np.ndindex(2, 3):
        want = oracle.exact(oracle.matern, x[j], noise[j], y[i, 0], new)
        for got, value in zip(found, (want.log_prob, want.mean, want.variance), strict=True):
            assert_allclose(got[i, j], value, 1e-9)


@full
def test_a_process_built_under_vmap_is_a_batch_whose_samples_differ(rng):
    x, y = rng.normal(size=(9, 2)).astype("f"), rng.normal(size=9).astype("f")
    build = lambda slope: so.GaussianProcess(oracle.MATERN[0], x, 0.1, lambda p: slope * p[0])
    batch = jax.vmap(build)(jnp.array([2.0, 2.0, -1.0]))
    want = [oracle.exact(oracle.matern, x, 0.1, y - s * x[:, 0], x).log_prob for s in (2, 2, -1)]
    assert_allclose(batch.log_prob(y), want, 1e-5)
    for draws in batch.sample(KEY, (5,)), batch.condition(y).sample(x, KEY, (5,)):
        assert draws.shape == (5, 3, 9) and np.all(draws[:, 0] != draws[:, 1])


@full
def test_ragged_points_with_several_outputs(rng, x64):
    mixing, noise = np.array([[1.0, 0.6], [0.6, 2.0]]), np.array([0.1, 0.2])
    k = lambda a, b: oracle.MATERN[0](a, b) * mixing
    xs, news = ([rng.uniform(0, 5, n) for n in lengths] for lengths in ((6, 0, 3), (2, 1, 4)))
    ys, masks = (
        [rng.normal(size=(len(x), 2)) for x in xs],
        [rng.random((len(x), 2)) < 0.8 for x in xs],
    )
    pack = lambda parts: so.Ragged.from_list(parts, capacity=sum(map(len, parts)) + 3)
    y, new = pack([np.where(m, y, np.nan) for m, y in zip(masks, ys, strict=True)]), pack(news)

    @jax.jit
    def results(x, mask, y, new):
        gp = so.GaussianProcess(k, x, noise, mask=mask)
        p = gp.condition(y)
        found = p.mean(new), p.mean(new, neighbors=12), p.variance(new)
        return gp.log_prob(y), found, p.sample(new, KEY, (1000,)), p.leave_one_out()[1]

    log_prob, found, draws, left_out = results(pack(xs), pack(masks), y, new)
    for i, x in enumerate(xs):
        both, seen = np.concatenate([x, news[i]]), np.flatnonzero(masks[i])
        joint, each = np.kron(oracle.matern(both, both), mixing), np.tile(noise, len(x))[seen]
        at = np.arange(2 * len(x), len(joint))
        want = oracle.exact(lambda i, j, a=joint: a[np.ix_(i, j)], seen, each, ys[i][masks[i]], at)
        assert_allclose(log_prob[i], want.log_prob, 1e-10, 1e-12)
        expected = np.reshape([want.mean, want.mean, want.variance], (3, -1, 2))
        assert_allclose([r[i] for r in found], expected, 1e-8)
        flat = np.moveaxis(draws[i], 1, 0).reshape(1000, -1)
        oracle.assert_distributed(flat, want.mean, want.covariance)
        precisions = np.linalg.inv(joint[np.ix_(seen, seen)] + np.diag(each)).diagonal()
        assert_allclose(np.asarray(left_out[i])[masks[i]], 1 / precisions, 1e-8)
    with pytest.raises(TypeError, match=r"elements of shape \(2,\)"):
        so.GaussianProcess(k, pack(xs), 0.1).log_prob(y.map(lambda row: row[:1]))


@pytest.mark.full(optimized=False)
def test_outputs_with_gaps_on_points_that_are_dicts(rng, x64):
    mixing = np.array([[1.0, 0.6], [0.6, 2.0]])
    k = lambda a, b: oracle.MATERN[0](a["t"], b["t"]) * (1 + (a["site"] == b["site"])) * mixing
    points = lambda n: {"t": rng.uniform(0, 5, n), "site": rng.integers(3, size=n)}
    x, new, y, mask = points(12), points(4), rng.normal(size=(12, 2)), rng.random((12, 2)) < 0.7
    both = {name: np.concatenate([x[name], new[name]]) for name in x}
    same = both["site"][:, None] == both["site"]
    joint = np.kron(oracle.matern(both["t"], both["t"]) * (1 + same), mixing)
    seen = np.flatnonzero(mask)
    noise = np.tile([0.1, 0.2], 12)[seen]
    want = oracle.exact(lambda i, j: joint[np.ix_(i, j)], seen, noise, y[mask], np.arange(24, 32))
    gp, y = so.GaussianProcess(k, x, np.array([0.1, 0.2]), mask=mask), np.where(mask, y, np.nan)
    posterior = gp.condition(y)
    assert_allclose(gp.log_prob(y), want.log_prob, 1e-10)
    assert_allclose(posterior.mean(new), want.mean.reshape(4, 2), 1e-9)
    assert_allclose(posterior.mean(new, neighbors=24), want.mean.reshape(4, 2), 1e-9)
    assert_allclose(gp.condition(y.ravel()).variance(new), want.variance, 1e-9)
    draws = posterior.sample(new, KEY, (1000,))
    assert draws.shape == (1000, 4, 2)
    oracle.assert_distributed(draws.reshape(1000, 8), want.mean, want.covariance)


@pytest.mark.full
@pytest.mark.parametrize("noise", [1e-2, 1e-4])
def test_a_smooth_posterior_on_a_fine_grid_has_the_right_spread_in_float32(noise, rng):
    x, new = rng.uniform(0, 5, 60).astype("f"), np.linspace(0, 5, 1000, dtype="f")
    want = oracle.exact(oracle.RBF[1], x, noise, np.sin(x), new)
    posterior = so.GaussianProcess(oracle.RBF[0], x, noise).condition(np.sin(x))
    assert_allclose(posterior.sample(new, KEY, (2000,)).std(0), np.sqrt(want.variance), 0.1)
    root = so.sqrt(posterior.covariance(new)).to_dense()
    assert_allclose(np.linalg.norm(root, axis=1), np.sqrt(want.variance), 0.05)


@full
def test_the_variance_of_a_few_weights_survives_float32(rng):
    for origin in (0, 300):
        x, new = ((origin + rng.normal(size=(n, 2))).astype("f") for n in (100_000, 5))
        posterior = so.GaussianProcess(so.kernels.Linear(), x, 0.01).condition(
            rng.normal(size=100_000)
        )
        weights = np.linalg.inv(np.eye(2) + x.astype(float).T @ x / 0.01)
        assert_allclose(posterior.variance(new), np.diag(new @ weights @ new.T), 1e-3)


@full(optimized=False)
@pytest.mark.parametrize("series", [True, False], ids=["trend", "low rank"])
def test_a_line_through_the_year_2000_survives_float32(series, rng):
    t, new = rng.uniform(1990, 2020, 1500).astype("f"), np.linspace(1985, 2025, 9, dtype="f")
    y = (series * np.sin(t) + 0.01 * t + 0.3 * rng.normal(size=len(t))).astype("f")
    k = oracle.TREND[0] if series else oracle.LINEAR[0]

    @jax.jit
    def results(mask):
        gp = so.GaussianProcess(k, t, 0.1, mask=mask)
        posterior = gp.condition(y)
        return gp.log_prob(y), posterior.mean(new), posterior.variance(new)

    for share in (0.7, 0.01, 0):
        mask = rng.random(len(t)) < share
        formula = oracle.TREND[1] if series else oracle.LINEAR[1]
        want = oracle.exact(formula, t[mask], 0.1, y[mask], new) if share else None
        with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
            log_prob, mean, variance = results(mask)
        assert_allclose(log_prob, want.log_prob if share else 0, atol=0.01)
        if share:
            assert_allclose((mean - want.mean) / np.sqrt(want.variance), 0, atol=0.01)
            assert_allclose(variance, want.variance, 0.01)


@pytest.mark.parametrize("kernel", [oracle.LINEAR, pytest.param(oracle.TREND, marks=full)])
def test_there_may_be_no_new_points(kernel):
    x = np.arange(300, dtype="f")
    variance = lambda: so.GaussianProcess(kernel[0], x, 0.1).condition(x).variance(x[:0])
    assert jax.eval_shape(variance).shape == (0,)


@full
def test_airfoil_agrees_with_scikit_learn(data_dir, x64):
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    table = np.loadtxt(data_dir / "airfoil.csv.gz", delimiter=",")
    x, y, new = table[:1200, :-1], table[:1200, -1], table[1200:, :-1]
    scales = x.std(0)
    theirs = GaussianProcessRegressor(40 * kernels.Matern(scales, nu=2.5), alpha=2, optimizer=None)
    mean, sd = theirs.fit(x, y).predict(new, return_std=True)
    gp = so.GaussianProcess(so.kernels.Matern52(scales, 40.0), x, 2.0)
    posterior = gp.condition(y)
    assert_allclose(gp.log_prob(y), theirs.log_marginal_likelihood_value_, 0, 1e-6)
    assert_allclose(posterior.mean(new), mean, 0, 1e-6)
    assert_allclose(np.sqrt(posterior.variance(new)), sd, 0, 1e-6)
