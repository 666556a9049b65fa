import io

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import structops as so
from structops.interop import from_arrays, to_arrays


def noisy(seed):
    x = np.random.default_rng(seed).normal(size=(12, 2)).astype(np.float32)
    return so.Kernel(so.kernels.RBF(1.0 + seed), x).add_diagonal(0.1 + seed)


def parts(seed):
    rng = np.random.default_rng(seed)
    weights = jnp.asarray(rng.normal(size=2), jnp.float32)
    return {
        "noisy": noisy(seed),
        "function": so.Kernel(lambda a, b: jnp.sum(weights * a * b), jnp.ones((3, 2))),
        "stack": so.stack([so.Identity(2), so.Diagonal(weights), so.Zero(2, 2)]),
        "ragged": so.Ragged.from_lengths(rng.normal(size=5), [seed, 3 - seed], max_length=3),
        "others": [seed, 0.5 * seed, "name", jnp.full(2, seed, jnp.bfloat16), np.arange(2) + seed],
        "key": jax.random.key(seed),
    }


def keyed(seed):
    return so.factorize(noisy(seed), key=jax.random.key(seed), solver=so.CG())


def factorised(seed):
    x = np.random.default_rng(seed).normal(size=(12, 2))
    return {"keyed": keyed(seed), "inverse": so.inv(noisy(seed)), "graph": so.neighbors(x, 3)}


def by_numpy(arrays, target, folder):
    np.savez(folder / "arrays.npz", **arrays)
    with np.load(folder / "arrays.npz") as file:
        return dict(file)


def by_flax(arrays, target, folder):
    serialization = pytest.importorskip("flax.serialization")
    return serialization.from_bytes(target, serialization.to_bytes(arrays))


def by_orbax(arrays, target, folder):
    with pytest.importorskip("orbax.checkpoint").StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "checkpoint", arrays)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "checkpoint", target)


def by_orbax_alone(arrays, target, folder):
    return by_orbax(jax.device_get(arrays), None, folder)


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert type(a) is type(b) and np.all(a == b)
        assert not isinstance(a, jax.Array) or jax.typeof(a) == jax.typeof(b)


full = lambda value: pytest.param(value, marks=pytest.mark.full)


@pytest.mark.parametrize("store", [by_numpy, full(by_flax), full(by_orbax), full(by_orbax_alone)])
@pytest.mark.parametrize("build", [parts, full(factorised), full(lambda _: so.Identity(3))])
def test_a_round_trip_keeps_values_and_types(build, store, tmp_path, x64):
    saved, like = build(1), build(2)
    assert_same(from_arrays(like, store(to_arrays(saved), to_arrays(like), tmp_path)), saved)


def test_a_float32_noisy_kernel_stays_float32_with_64_bit_types_on(x64):
    file = io.BytesIO()
    eqx.tree_serialise_leaves(file, noisy(1))
    arrays = jax.device_get(to_arrays(noisy(1)))
    for like in (noisy(2), jax.eval_shape(lambda: noisy(2))):
        file.seek(0)
        for loaded in (so.load(file, like), from_arrays(like, arrays)):
            assert_same(loaded, noisy(1))
            assert loaded.dtype == np.float32


@pytest.mark.full
def test_equinox_stores_a_keyed_factorisation(tmp_path):
    saved = keyed(1)
    eqx.tree_serialise_leaves(tmp_path / "keyed.eqx", saved)
    assert eqx.tree_deserialise_leaves(tmp_path / "keyed.eqx", keyed(2)).logdet() == saved.logdet()


def test_a_dict_of_parameters_can_be_trained():
    like = so.Diagonal(jnp.zeros(2))
    arrays = to_arrays(so.Diagonal([2.0, 4.0]))
    (name,) = (name for name in arrays if arrays[name].dtype == np.float32)
    loss = lambda d: from_arrays(like, arrays | {name: d}).trace() ** 2
    assert jax.jit(jax.grad(loss))(arrays[name]).tolist() == [12, 12]


def test_edited_arrays_load_into_a_function():
    build = lambda w: so.Kernel(lambda a, b: w * a * b, jnp.arange(3.0))
    arrays = to_arrays(build(jnp.float32(2)))
    loaded = from_arrays(build(jnp.float32(1)), arrays | {"k.arrays.0": np.float32(5)})
    assert loaded.diagonal().tolist() == [0, 5, 20]


def test_a_plain_pytree_is_only_its_arrays():
    assert list(to_arrays({"w": jnp.ones(2), "step": 1})) == ["step", "w"]


def test_an_array_that_a_library_cast_is_refused():
    build = lambda w: {"op": so.Identity(2), "w": w}
    arrays = to_arrays(build(jnp.array([1.7, 2.2])))
    with pytest.raises(ValueError, match=r"saved as float32, but is int32.*without a target"):
        from_arrays(build(jnp.arange(2)), arrays | {"w": np.int32([1, 2])})


@pytest.mark.full(optimized=False)
def test_a_dict_of_version_2_loads_without_its_factor():
    """It had no header, and an array for each leaf of a factor."""
    arrays = {name: a for name, a in to_arrays(keyed(1)).items() if not name.startswith("__")}
    arrays["_factor.key"] = arrays.pop("_factor.0.key")
    arrays |= {"_factor._marker": np.int32([0]), "_factor.preconditioner.w": np.ones((3, 12), "f")}
    assert_same(from_arrays(keyed(2), arrays), keyed(1))
    with pytest.raises(ValueError, match=r"has '_op\.other' besides"):
        from_arrays(keyed(2), arrays | {"_op.other": np.ones(1)})


def test_what_does_not_fit_is_named():
    like = {"w": jnp.ones(2), "op": so.Identity(2)}
    arrays = to_arrays(like)
    for changed, message in [
        ({"w": np.ones(3, np.float32)}, r"'w'.* must be float32\[2\], but is float32\[3\]"),
        ({"w": np.ones(2, np.int32)}, r"but is int32\[2\]"),
        ({"v": np.ones(2)}, "lacks none and has 'v' besides"),
        ({"op._marker": np.array([5, 0])}, "shape of an empty leaf"),
    ]:
        with pytest.raises(ValueError, match=message):
            from_arrays(like, arrays | changed)
    with pytest.raises(ValueError, match="lacks 'w'"):
        from_arrays(like, to_arrays({"op": like["op"]}))
    with pytest.raises(TypeError, match="arrays must be a dict"):
        from_arrays(arrays, like["op"])
    with pytest.raises(ValueError, match="distinct paths"):
        to_arrays({"a.b": 1, "a": {"b": 2}})
    with pytest.raises(TypeError, match="abstract"):
        to_arrays(jax.eval_shape(lambda: like))
    cut = lambda *lengths: so.Ragged.from_lengths(np.ones(4), lengths)
    with pytest.raises(ValueError, match="max_length of at least 3"):
        from_arrays(cut(2, 2), to_arrays(cut(1, 3)))
