"""`so.load` of bare leaves: types, keys, factors of other methods, and files that don't fit."""

import io

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import structops as so
from structops._core.tracing.closure import Hoisted
from tests.release import cases
from tests.release.cases import OTHER, Values
from tests.release.helpers import arrays_of, assert_matches, filled, released, saved, traced

pytestmark = pytest.mark.usefixtures("quick_compile")


def skeleton(case):
    return eqx.filter_eval_shape(lambda: case(Values(OTHER))[0])


def test_paths_follow_the_suffix_rule_of_equinox(tmp_path):
    eqx.tree_serialise_leaves(tmp_path / "a", so.Diagonal([1.0, 2.0]))
    eqx.tree_serialise_leaves(tmp_path / "b.bin", so.Diagonal([1.0, 2.0]))
    for path in (tmp_path / "a", str(tmp_path / "a.eqx"), tmp_path / "b.bin"):
        assert so.load(path, so.Diagonal([0.0, 0.0])).d.tolist() == [1, 2]


def test_a_file_is_read_from_its_position():
    file = io.BytesIO(b"header\n" + saved(jnp.arange(2)).read())
    file.readline()
    assert so.load(file, jnp.zeros(2, int)).tolist() == [0, 1]


@pytest.mark.parametrize("abstract", [False, True])
@pytest.mark.parametrize("saved_with_x64", [False, True])
def test_a_float32_kernel_stays_float32(x64, abstract, saved_with_x64):
    x = np.float32([0, 1, 3])
    build = lambda s: so.Kernel(so.kernels.RBF(s), x).add_diagonal(s)
    with jax.enable_x64(saved_with_x64):
        file = saved(build(0.5))
    like = jax.eval_shape(build, 2.0) if abstract else build(2.0)
    loaded = so.load(file, like)
    assert loaded.dtype == np.float32
    assert eqx.tree_equal(loaded, build(0.5))
    weak = lambda tree: [leaf.weak_type for leaf in jax.tree.leaves(tree)]
    assert weak(loaded) == weak(like)


def test_leaves_of_every_type():
    build = lambda i: [
        *(i, float(i), bool(i), np.float32(i), np.full(2, i / 3), "name", jnp.tanh, None),
        *(jnp.full(2, i, jnp.bfloat16), jnp.full(2, i / 2), jnp.full(2, i, jnp.uint8)),
    ]
    loaded = so.load(saved(build(1)), build(0))
    assert eqx.tree_equal(loaded, build(1), typematch=True)
    assert loaded[-2].weak_type


def test_rounding_to_32_bits_warns():
    with pytest.warns(UserWarning, match="jax_enable_x64"):
        assert so.load(saved(np.array([0.1, 0.3])), jnp.zeros(2))[0] == np.float32(0.1)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_key_data_loads_as_a_typed_key(impl):
    build = lambda seed: jax.random.split(jax.random.key(seed, impl=impl))
    for like in (build(0), jax.eval_shape(lambda: build(0))):
        assert (so.load(saved(jax.random.key_data(build(1))), like) == build(1)).all()


def keys_of(tree):
    leaves = [leaf for path, leaf in jax.tree.leaves_with_path(tree) if "key" in str(path[-1])]
    return [np.asarray(k if k.dtype == jnp.uint32 else jax.random.key_data(k)) for k in leaves]


@pytest.mark.parametrize(
    ("name", "part", "rank"),
    [
        ("factorize-cg-keyed", cases.kernel, 2),
        ("factorize-cg-keyed", cases.kernel, 1),
        pytest.param("factorize-cg-keyed-mapped", cases.mapped, 1, marks=pytest.mark.full),
    ],
)
def test_a_saved_key_survives(name, part, rank):
    """Another rank stands for another preconditioner, so the factor is made again."""
    like = skeleton(cases.factorize(part, key=jax.random.key(0), solver=so.CG(rank=rank)))
    loaded = so.load(released(name), like)
    assert jax.tree.structure(loaded) == jax.tree.structure(like)
    np.testing.assert_equal(
        keys_of(loaded), [a for a in arrays_of(released(name)) if a.dtype == np.uint32]
    )
    assert_matches(loaded, traced(name)[1], exact=False)


def test_a_key_that_the_file_lacks_is_the_skeletons():
    case = cases.factorize(cases.kernel, key=jax.random.key(5), solver=cases.CG)
    like = case(Values(OTHER))[0]
    np.testing.assert_equal(keys_of(so.load(released("factorize-cg"), like)), keys_of(like))
    with pytest.raises(ValueError, match="like is abstract"):
        so.load(released("factorize-cg"), skeleton(case))


# Each skeleton has another method than the file's, as it would after a change of rules.
LU = {"solver": so.LU()}
REMADE = {
    "factorize-cholesky": cases.factorize(cases.kernel, **LU),
    "factorize-stack": cases.factorize(cases.mixed, **LU),
    "factorize-inverse": cases.factorize(cases.inv(cases.dense, solver=so.GMRES(restart=2))),
    "inv-block-diag": cases.inv(cases.block_diag, **LU),
    "inv-stack": cases.inv(cases.mixed, throw=False, **LU),
    "inv-lu-transposed": cases.transposed(cases.inv(cases.toeplitz, solver=so.GMRES(restart=3))),
    "sqrt-iterative": cases.sqrt(cases.kernel, solver=so.CG(rank=1)),
}


@pytest.mark.full
@pytest.mark.parametrize("name", REMADE)
def test_derived_leaves_are_made_again(name):
    like = skeleton(REMADE[name])
    loaded = so.load(released(name), like)
    assert jax.tree.structure(loaded) == jax.tree.structure(like)
    assert eqx.tree_equal(jax.eval_shape(lambda: loaded), like)
    assert_matches(loaded, traced(name)[1], exact=name != "factorize-inverse")


def lazy_root(op):
    return so.sqrt(op, solver=cases.CG)


@pytest.mark.parametrize(
    ("name", "part", "root"),
    [
        ("sqrt-dense", cases.kernel, lazy_root),
        ("sqrt-linear-no-throw", cases.linear, lambda op: 1.0 * lazy_root(op)),
        (
            "sqrt-linear-stack",
            cases.stacked(cases.linear, cases.plus_noise(cases.weights), cases.linear),
            so.vmap(lazy_root),
        ),
    ],
)
def test_a_dense_root_takes_the_place_of_a_lazy_one(name, part, root):
    loaded = so.load(released(name), skeleton(cases.of(root, lambda a: a, part)))
    assert isinstance(loaded, so.Dense) and loaded.is_psd
    assert_matches(loaded, traced(name)[1])


class Late:
    """A program whose last array was no leaf in version 1."""

    late = 1
    source = None


def test_late_leaves_come_from_the_file_if_it_has_them():
    build = lambda *values: [Hoisted(tuple(map(jnp.float32, values)), program), jnp.arange(2)]
    program = Late()
    assert eqx.tree_equal(so.load(saved(build(1, 2)), build(3, 4)), build(1, 2))
    assert eqx.tree_equal(so.load(saved(build(1)), build(3, 4)), build(1, 4))
    with pytest.raises(ValueError, match="like is abstract"):
        so.load(saved(build(1)), jax.eval_shape(lambda: build(3, 4)))


def test_an_ambiguous_file_raises():
    """The last three arrays end an LU factor, or are the late leaves of three functions."""
    marker, column = jnp.zeros(0), jnp.ones((2, 1))
    op, order = so.psd(jnp.eye(2)), jnp.arange(2)
    cholesky = [marker, op, jnp.int32(0), jnp.float32(0), jnp.eye(2)]
    functions = [Hoisted((array,), Late()) for array in (order, column, column)]
    like = [jax.eval_shape(lambda: so.factorize(op, solver=cases.CG)), functions]
    with pytest.raises(ValueError, match="ambiguous"):
        so.load(saved([op, cholesky, order, column, column]), like)


@pytest.mark.parametrize(
    ("file", "error", "message"),
    [
        (lambda: saved(so.Diagonal(jnp.ones(3))), ValueError, r"float32\[2\] for like.d, but is"),
        (lambda: saved([jnp.ones(0), jnp.ones(2, int)]), ValueError, r"but is int32\[2\]"),
        (lambda: saved([jnp.ones(0), jnp.ones(2, "float16")]), ValueError, "but is float16"),
        (lambda: io.BytesIO(saved(so.Diagonal(jnp.ones(2))).read()[:-1]), ValueError, "cut short"),
        (io.BytesIO, ValueError, "cut short"),
        (lambda: io.BytesIO(b"a text, and no array"), ValueError, "not from eqx"),
        (lambda: saved([so.Diagonal(jnp.ones(2))] * 2), ValueError, "left over"),
        (io.StringIO, TypeError, "binary mode"),
        (lambda: 3, TypeError, "path or a binary file"),
    ],
)
def test_a_bad_file_raises(file, error, message):
    with pytest.raises(error, match=message):
        so.load(file(), so.Diagonal(jnp.zeros(2)))


def test_a_second_factorisation_is_not_taken_for_a_factor():
    twice = io.BytesIO(released("factorize-cg").read() * 2)
    with pytest.raises(ValueError, match="left over"):
        so.load(twice, filled(traced("factorize-cholesky")[0]))


def test_segments_must_keep_within_the_skeletons_bound():
    build = lambda *lengths: so.Ragged.from_list([np.ones(n, np.float32) for n in lengths])
    with pytest.raises(ValueError, match="max_length of at least 3"):
        so.load(saved(build(3, 1)), build(2, 2))


def test_positions_must_keep_within_the_skeletons_shape():
    with pytest.raises(ValueError, match=r"shape of at least \(1, 3\)"):
        so.load(saved(so.Sparse([1.0], [0], [2], (2, 3))), so.Sparse([1.0], [0], [0], (2, 2)))


def test_derived_arrays_are_never_trusted():
    build = lambda d: so.factorize(so.psd(jnp.diag(jnp.array(d))))
    stale = jax.tree.leaves(build([4.0, 9.0]))
    given = jax.tree.leaves(so.psd(jnp.diag(jnp.array([2.0, 5.0]))))
    loaded = so.load(saved([given, stale[len(given) :]]), build([1.0, 1.0]))
    np.testing.assert_allclose(loaded.solve(jnp.ones(2)), [0.5, 0.2], 1e-6)


@pytest.mark.full(optimized=False)
def test_parts_of_one_kind_in_a_row_are_told_apart():
    names = ["factorize-woodbury", "factorize-cg", "factorize-woodbury", "inv-cg"]
    file = io.BytesIO(b"".join(released(name, "v2").read() for name in names))
    like = [traced(name, "v2")[0] for name in names]
    like[1] = skeleton(cases.factorize(cases.kernel))
    for name, part in zip(names, so.load(file, like), strict=True):
        assert_matches(part, traced(name, "v2")[1], exact=False)


def test_a_traced_skeleton_is_refused():
    file = saved(jnp.ones(2))
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda like: so.load(file, like))(jnp.zeros(2))
