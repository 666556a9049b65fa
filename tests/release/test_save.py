"""`so.save`, and what `so.load` makes of its files."""

import gzip
import io
import json
import os
import tomllib
import zipfile
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import structops as so
from structops import kernels
from tests.release import cases
from tests.release.helpers import filled, saved, written

pytestmark = pytest.mark.usefixtures("quick_compile")
slower = pytest.mark.full(optimized=False)
X = np.linspace(0, 3, 6, dtype=np.float32)


def noisy(lengthscale):
    return so.Kernel(kernels.RBF(lengthscale), X).add_diagonal(0.5)


def test_the_version_has_one_source():
    project = tomllib.loads((Path(so.__file__).parents[1] / "pyproject.toml").read_text())
    assert project["tool"]["hatch"]["version"]["path"] == "structops/__init__.py"
    assert "version" not in project["project"] and so.__version__.count(".") == 2


# What a file holds.


def everything(i):
    return {
        "python": [i, float(i), bool(i), 1j * i, "name", jnp.tanh, None, ()],
        "numpy": [np.float32(i), np.full(2, i / 3), np.full(2, i, ">i2"), np.zeros((2, 0))],
        "jax": [jnp.full(2, i, t) for t in (jnp.bfloat16, jnp.float8_e5m2, jnp.int4, jnp.uint8)],
        "keys": [jax.random.key(i), jax.random.split(jax.random.key(i, impl="rbg"))],
        "a.b": i,
        "a": {"b": 2 * i, "file/\0": 3 * i},
        "__version__": 4 * i,
        "weak": jnp.full(2, i / 2),
    }


def test_any_pytree_keeps_its_values_and_types():
    loaded = so.load(written(everything(1)), everything(0))
    assert eqx.tree_equal(loaded, everything(1), typematch=True)
    assert loaded["weak"].weak_type
    with np.load(written(everything(1))) as file:
        assert file["__version__"] == 4
        assert all(isinstance(file[name], np.ndarray) for name in file)


@pytest.mark.parametrize(
    ("tree", "like"),
    [
        (lambda: jnp.ones(2, jnp.float8_e5m2), lambda: jnp.ones(2, jnp.float8_e4m3fn)),
        (lambda: jnp.ones(2, jnp.int4), lambda: jnp.ones(2, jnp.float8_e4m3fn)),
        (lambda: jax.random.key(0, impl="rbg"), lambda: jax.random.key(0, impl="unsafe_rbg")),
        (lambda: jnp.array([1.7, 2.2]), lambda: jnp.arange(2)),
        (lambda: np.array([2**40]), lambda: jnp.arange(1)),
    ],
)
def test_another_type_is_refused(tree, like):
    with pytest.raises(ValueError, match="must be"):
        so.load(written(tree()), like())


@slower
def test_nothing_derived_is_saved():
    gp = so.GaussianProcess(kernels.RBF(), X, 0.5)
    factor = so.factorize(noisy(1.0), key=jax.random.key(3), solver=cases.CG)
    tree = [factor, so.inv(noisy(1.0)), so.sqrt(noisy(1.0), solver=cases.CG), gp.condition(X + 1)]
    with np.load(written(tree)) as file:
        floats = [file[name] for name in file if file[name].dtype.kind == "f"]
        (key,) = (file[name] for name in file if file[name].dtype == np.uint32)
    assert [a.tolist() for a in floats if a.ndim] == [*[X.tolist()] * 4, (X + 1).tolist()]
    assert any(np.array_equal(key, leaf) for leaf in jax.tree.leaves(factor))


@pytest.mark.parametrize("write", [written, saved])
@pytest.mark.parametrize("impl", ["threefry2x32", pytest.param("rbg", marks=slower)])
def test_a_factorisation_comes_back_with_its_key(impl, write):
    build = lambda i: so.factorize(
        noisy(1.0 + i), key=jax.random.key(i, impl=impl), solver=cases.CG
    )
    assert eqx.tree_equal(so.load(write(build(1)), jax.eval_shape(lambda: build(2))), build(1))


@slower
def test_a_product_that_holds_one_array_twice_keeps_its_method():
    def build(c):
        a = so.Dense(np.full((70, 2), c, np.float32))
        return so.factorize(so.psd(a @ so.Diagonal([1.0, 2.0]) @ a.T).add_diagonal(1.0))

    assert eqx.tree_equal(so.load(written(build(2)), build(1)), build(2))


@slower
@pytest.mark.parametrize("write", [written, saved])
def test_a_posterior_that_vmap_made_keeps_its_axes(write, rng):
    y = rng.normal(size=(2, 6)).astype(np.float32)
    build = jax.vmap(lambda s: so.GaussianProcess(kernels.RBF(s), X, 0.5).condition(y))
    loaded = so.load(write(build(jnp.array([0.5, 2.0]))), jax.eval_shape(build, jnp.ones(2)))
    matrices = [cases.rbf(X / s) for s in (0.5, 2.0)]
    expected = [y @ np.linalg.solve(cases.noisy(a, 0.5), a) for a in matrices]
    np.testing.assert_allclose(jax.vmap(lambda p: p.mean(X))(loaded), expected, atol=1e-5)


@pytest.mark.parametrize("which", [eqx.is_array, eqx.is_inexact_array])
def test_an_optimisers_moments_of_a_factor_stay_zeros(which):
    def build(lengthscale):
        model = so.inv(noisy(lengthscale))
        return model, optax.adam(0.1).init(eqx.filter(model, which))

    assert eqx.tree_equal(so.load(written(build(0.5)), build(1.0)), build(0.5))


@slower
def test_a_model_that_diverged_loads_and_fails_when_it_is_used():
    broken = jax.tree.map(lambda x: x * np.nan if x.dtype.kind == "f" else x, so.inv(noisy(1.0)))
    loaded = so.load(written([broken, 7]), [so.inv(noisy(1.0)), 0])
    assert loaded[1] == 7
    with pytest.raises(RuntimeError):
        (loaded[0] @ X).block_until_ready()


# Another model.


def squared(c):
    return lambda a, b: jnp.exp(-jnp.sum((a - b) ** 2) / c)


class Shifted(so.Operator):
    d: jax.Array
    shift: float = eqx.field(static=True)
    matrix_shape, dtype = (6, 6), jnp.float32

    def _matmul(self, x):
        return (self.d[:, None] + self.shift) * x


def with_spares(k):
    padded = jnp.where(np.arange(400) < 6, np.resize(X, 400), jnp.nan)
    return so.Kernel(k, so.Ragged.from_lengths(padded, [4, 2], max_length=4))


def by_field(c):
    k = lambda a, b: kernels.RBF()(a["t"], b["t"]) * jnp.where(a["id"] == b["id"], 1.0, c)
    return so.Kernel(k, {"t": X, "id": np.arange(6, dtype=np.int32) % 2})


A = np.float32([[2, 1], [0, 3]])
RBF, Matern12 = kernels.RBF, kernels.Matern12
# Each builds a part from one setting. Then come what is saved, and what the skeleton has.
OTHERS = {
    "kernel": (lambda k: k(), RBF, Matern12),
    "kernel in a sum": (lambda k: so.Kernel(RBF() + k(), X).add_diagonal(1), RBF, Matern12),
    "degree": (kernels.Polynomial, 2, 3),
    "sum or product": (lambda f: f(RBF(), RBF()), lambda a, b: a + b, lambda a, b: a * b),
    "number": (lambda c: so.Kernel(squared(c), X), 2.0, 2.01),
    "number, points far apart": (lambda c: so.Kernel(squared(c), 100 * X), 2.0, 3.0),
    "number in a bare kernel": (lambda c: RBF() * squared(c), 2.0, 3.0),
    "number in a batch": (lambda c: so.Kernel(squared(c), np.stack([X, X])[..., None]), 2.0, 3.0),
    "number, ragged": (lambda c: with_spares(squared(c)), 2.0, 3.0),
    "number, fields": (by_field, 0.5, 0.25),
    "number, huge": (lambda c: so.Kernel(squared(c), np.arange(1e6, dtype="f")), 2.0, 3.0),
    "function": (lambda c: so.Function(lambda v: v.at[700].mul(c), (1000, 1000)), 2.0, 3.0),
    "subclass": (lambda c: Shifted(jnp.asarray(X), c), 1.0, 2.0),
    "mean": (lambda c: so.GaussianProcess(RBF(), X, 0.1, lambda p: c * p), 1.0, 2.0),
    "sparse": (lambda n: so.Sparse([1.0], [0], [1], (2, n)), 3, 2),
    "identity": (so.Identity, 3, 2),
    "triangle": (lambda lower: so.Triangular(A, lower), True, False),
    "dense": (lambda kind: kind(A), so.Dense, so.Triangular),
    "psd": (lambda kind: kind(A), so.Dense, so.psd),
    "band": (lambda k: so.Banded([X, X[1:]], [0, k]), 1, -1),
    "slice": (lambda i: so.Toeplitz(X)[i : i + 4 : 2], 0, 1),
    "order": (lambda i: so.stack([(so.Dense(A), so.Identity(2))[j] for j in (0, i, 1 - i)]), 0, 1),
}


@pytest.mark.parametrize("name", OTHERS)
def test_another_model_is_refused(name):
    build, own, other = OTHERS[name]
    tree = {"step": 1, "part": build(own)}
    assert eqx.tree_equal(*(jax.tree.structure(t) for t in (so.load(written(tree), tree), tree)))
    like = eqx.filter_eval_shape(lambda: {"step": 0, "part": build(other)})
    with pytest.raises(ValueError, match=r"like\['part'\].* describes another model"):
        so.load(written(tree), like)
    with pytest.raises(ValueError, match=r"like\['part'\].* describes another model"):
        so.interop.from_arrays(like, so.interop.to_arrays(tree))


@slower
def test_a_filters_root_of_another_kernel_is_refused():
    op = lambda k: so.Kernel(k, np.arange(300, dtype=np.float32)).add_diagonal(0.5)
    build = lambda k: so.cholesky(op(k), max_bytes=2**16)
    a, b = kernels.Matern32(), Matern12()
    with pytest.raises(ValueError, match=r"like.model describes another model"):
        so.load(written(build(a + b)), jax.eval_shape(build, b + a))


def test_the_part_is_named_before_anything_is_factorised():
    build = lambda k: so.factorize(so.Kernel(RBF() + k(), X).add_diagonal(0.5))
    message = r"like._op.terms\[0\].k.right .* must be RBF, but is Matern12"
    with pytest.raises(ValueError, match=message):
        so.load(written(build(RBF)), jax.eval_shape(lambda: build(Matern12)))


def test_what_is_the_same_matrix_loads():
    again = lambda a, b: 1 / jnp.exp(jnp.sum(jnp.square(b - a)) * 0.5)
    loaded = so.load(written(so.Kernel(squared(2.0), X)), so.Kernel(again, 0 * X))
    np.testing.assert_allclose(loaded.to_dense(), cases.rbf(X), 1e-5)
    assert so.load(written(so.Dense(A @ A.T)), so.psd(A)).is_psd


@pytest.mark.parametrize("saved_with_x64", [False, True])
def test_a_function_that_magnifies_rounding_loads_in_either_width(saved_with_x64):
    t = 1e4 + 7 * np.arange(40.0)
    build = lambda: so.Kernel(lambda a, b: jnp.cos(a / 0.7 - b / 0.7), t)
    with jax.enable_x64(saved_with_x64):
        file = written(build())
    with jax.enable_x64(not saved_with_x64):
        like = build() if saved_with_x64 else so.Kernel(build().k, t.astype(np.float32))
        np.testing.assert_array_equal(so.load(file, like).x, t)


@slower
def test_a_function_with_a_costly_product_is_saved_without_one():
    op = so.Kernel(RBF(), np.arange(33_000, dtype=np.float32))
    build = lambda c: so.Function(lambda v: c * (op @ v), op.shape)
    # It has no values, so its Python number is the skeleton's.
    like = filled(jax.eval_shape(lambda: build(3.0)))
    tree = jax.tree.map(lambda x: x + 1, filled(jax.eval_shape(lambda: build(2.0))))
    assert eqx.tree_equal(*(jax.tree.leaves(t) for t in (so.load(written(tree), like), tree)))


# Numbers that don't fit.


@pytest.mark.parametrize("write", [written, saved])
@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1e60, 1.0], "out of the range"),
        ([1e-60, 0.0], "out of the range"),
        (2459000.3 + np.linspace(0, 3000, 200), "too close"),
        (2459000.0 + np.arange(9) / 24, "too close"),
    ],
)
def test_what_float32_cannot_hold_is_refused(values, message, write):
    with pytest.raises(ValueError, match=rf"like\['t'\].*{message}.*jax_enable_x64"):
        so.load(write({"t": np.array(values)}), {"t": jnp.zeros(len(values))})


def test_a_weak_number_must_fit_too():
    with jax.enable_x64(True):
        file = written(RBF(variance=1e60))
    with pytest.raises(ValueError, match=r"like.variance .* 1e\+60"):
        so.load(file, RBF())


# Paths and files.


@pytest.mark.parametrize("name", ["model", "model.npz", "model.eqx", "v1.5"])
def test_a_path_is_used_as_it_is(name, tmp_path):
    so.save(str(tmp_path / name), 1)
    so.save(tmp_path / name, 2)
    assert os.listdir(tmp_path) == [name]
    eqx.tree_serialise_leaves(tmp_path / "other.eqx", 3)
    if name == "model":
        (tmp_path / "other.eqx").rename(tmp_path / "model.eqx")
    assert so.load(tmp_path / name, 0) == 2


@pytest.mark.parametrize("failure", [OSError, KeyboardInterrupt])
def test_a_failed_save_leaves_the_old_file_and_nothing_else(failure, tmp_path, monkeypatch):
    def write_some(file, *_, **__):
        file.write(b"half")
        raise failure

    so.save(tmp_path / "a", 1)
    monkeypatch.setattr(np.lib.format, "write_array", write_some)
    with pytest.raises(failure):
        so.save(tmp_path / "a", 2)
    assert os.listdir(tmp_path) == ["a"] and so.load(tmp_path / "a", 0) == 1


def test_a_link_and_a_files_permissions_stay(tmp_path):
    so.save(tmp_path / "a", 1)
    (tmp_path / "a").chmod(0o600)
    (tmp_path / "link").symlink_to("a")
    so.save(tmp_path / "link", 2)
    assert so.load(tmp_path / "a", 0) == 2 and (tmp_path / "a").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(("opener", "mode"), [(open, "wb"), (open, "ab"), (gzip.open, "wb")])
def test_a_binary_file_is_used_from_its_position(opener, mode, tmp_path):
    with opener(tmp_path / "a", mode) as file:
        file.write(b"header\n")
        so.save(file, X)
    with opener(tmp_path / "a", "rb") as file:
        file.readline()
        np.testing.assert_array_equal(so.load(file, 0 * X), X)


def test_damage_is_refused_or_changes_nothing():
    tree = so.Diagonal([1.0, 2.0])
    data = written(tree).read()
    for end in range(0, len(data), 37):
        with pytest.raises(ValueError, match="cut short"):
            so.load(io.BytesIO(data[:end]), tree)
    refused = 0
    for at in range(0, len(data), 3):
        try:
            loaded = so.load(io.BytesIO(data[:at] + bytes([data[at] ^ 16]) + data[at + 1 :]), tree)
            assert loaded.d.tolist() == [1, 2]
        except ValueError:
            refused += 1
    assert refused > len(data) / 6
    with pytest.raises(ValueError, match="more than one"):
        so.load(io.BytesIO(data * 2), tree)


def test_a_newer_version_is_refused_by_name():
    file = io.BytesIO()
    np.savez(file, __version__=5, unknown=json.dumps({}))
    file.seek(0)
    with pytest.raises(ValueError, match=r"version 5, from a newer release.*Upgrade"):
        so.load(file, 0)


def test_an_archive_of_something_else_is_refused():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("notes.txt", "no array")
    with pytest.raises(ValueError, match=r"not from so\.save"):
        so.load(io.BytesIO(file.getvalue()), 0)


def test_bad_arguments_are_refused(tmp_path):
    for file, tree, error, message in [
        (io.StringIO(), 1, TypeError, "binary mode"),
        (X, tmp_path / "a", TypeError, "path or a binary file"),
        (tmp_path / "a", jax.eval_shape(lambda: X), TypeError, "abstract"),
        (tmp_path / "a", {"x": np.array([None])}, TypeError, "x has Python objects"),
        (tmp_path / "none" / "a", 1, FileNotFoundError, "folder that exists"),
    ]:
        with pytest.raises(error, match=message):
            so.save(file, tree)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: so.save(tmp_path / "a", x))(X)
    assert not os.listdir(tmp_path)


@slower
def test_ragged_series_on_the_same_times_are_still_one_series():
    x = so.Ragged.from_list([np.linspace(0, 3000, 40_000, dtype="f"), X])
    series = lambda scale: so.Kernel(kernels.Matern12(scale), x)
    build = lambda scale: so.factorize((series(scale) + series(5.0)).add_diagonal(0.1))
    loaded = so.load(written(build(1.0)), build(2.0))
    np.testing.assert_allclose(loaded.logdet(), build(1.0).logdet(), rtol=1e-6)


@slower
def test_a_posterior_must_have_its_outputs_laid_out_as_they_were():
    process = so.GaussianProcess(lambda a, b: jnp.exp(-((a - b) ** 2)) * jnp.eye(2), X, 0.1)
    with pytest.raises(ValueError, match="another model"):
        so.load(written(process.condition(np.ones((6, 2)))), process.condition(np.ones(12)))
