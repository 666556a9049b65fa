import functools
import io
import pathlib
import zipfile

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import structops as so
from tests.release import cases, cases_v2, cases_v3, cases_v4
from tests.release.cases import OTHER, SAVED, Model, Values

CASES = {"v1": cases.CASES, "v2": cases_v2.CASES, "v3": cases_v3.CASES, "v4": cases_v4.CASES}
LATE = "hidden-arrays", "v1"  # Its skeleton gives the arrays that the file lacks.
# Without this many of their last arrays, these files of version 2 are whole files of version 1.
WHOLE = {"vast": 1, "factorize-rule-module": 2, "inv-rule-module": 2, "factorize-linear-stack": 2}
# And these are whole files of a later release, which has no leaf for a constant or a second half.
LATER = {"scaled": 1, "gram": 2, "gram-batch": 2, "gram-sparse": 4, "factorize-gram": 3}
LATER |= {"gram-toeplitz": 3, "function-difference": 1, "function-gram": 2}
# Before version 4 these had other leaves, which they keep.
KEPT = {"gram-low-rank", "function-difference", "function-gram", "function-gram-low-rank"}


def archive_of(version):
    return zipfile.ZipFile(pathlib.Path(__file__).parent / version / "saved.zip")


def released(name, version="v1"):
    with archive_of(version) as archive:
        return io.BytesIO(archive.read(f"{name}.{'eqx' if version in ('v1', 'v2') else 'npz'}"))


def is_iterative(name):
    return "-cg" in name or "gmres" in name


def saved(tree, **options):
    file = io.BytesIO()
    eqx.tree_serialise_leaves(file, tree, **options)
    file.seek(0)
    return file


def written(tree):
    file = io.BytesIO()
    so.save(file, tree)
    file.seek(0)
    return file


def arrays_of(file):
    found = []
    while file.tell() < len(file.getvalue()):
        found.append(np.load(file))
    return found


@functools.cache
def traced(name, version="v1"):
    """A case's abstract skeleton, and what NumPy expects of its file. Nothing is compiled."""
    expected = []

    def build():
        tree, matrix = CASES[version][name](Values(SAVED))
        expected.append(matrix)
        return tree

    return eqx.filter_eval_shape(build), expected[0]


def built(name):
    """A skeleton from other values than the file's."""
    return CASES["v1"][name](Values(OTHER))[0]


def filled(like):
    """An abstract skeleton with 3 in every entry, which is quicker than building one."""
    is_abstract = lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct)
    fill = lambda leaf: jax.device_put(np.full(leaf.shape, 3, leaf.dtype))
    return jax.tree.map(lambda leaf: fill(leaf) if is_abstract(leaf) else leaf, like)


@eqx.filter_jit
def _use(loaded, b, exact):
    is_ragged = lambda op: type(op).__name__ == "RaggedKernel"
    if isinstance(loaded, so.Operator):
        return [(so.block_diag(loaded) if is_ragged(loaded) else loaded) @ b]
    if is_ragged(loaded._op):
        rows = so.Ragged.from_lengths(b, [3, 0, 2])
        return [loaded.solve(rows).values, loaded.logdet().sum()]
    return [loaded.solve(b), loaded.logdet()] if exact else [loaded.solve(b)]


def assert_matches(loaded, expected, exact=True):
    """An operator multiplies as `expected` does, and a factorisation solves as it does."""
    if isinstance(loaded, Model):
        for name, matrix in expected.parts.items():
            assert_matches(loaded.parts[name], matrix)
        np.testing.assert_equal(loaded.before, expected.before)
        np.testing.assert_equal(jax.tree.map(np.asarray, loaded.after), expected.after)
        return
    if isinstance(loaded, so.gp.Posterior):
        new, *moments = expected
        new = so.Ragged.from_list(new) if isinstance(new, list) else new
        for found, value in zip((loaded.mean(new), loaded.variance(new)), moments, strict=True):
            found = found.values if isinstance(found, so.Ragged) else found
            np.testing.assert_allclose(found, value, rtol=1e-3, atol=1e-4)
        return
    b = np.random.default_rng(0).normal(size=(expected.shape[-1], 2)).astype(np.float32)
    if isinstance(loaded, so.Operator):
        wanted = [expected @ b]
    else:
        wanted = [np.linalg.solve(expected, b), np.linalg.slogdet(expected)[1]]
    for found, value in zip(_use(loaded, jnp.asarray(b), exact), wanted, strict=False):
        assert found.shape == value.shape
        np.testing.assert_allclose(found, value, rtol=0, atol=5e-5 * np.abs(value).max())


def assert_loads(name, version):
    """A released file gives the saved model, in the skeleton's structure."""
    abstract, expected = traced(name, version)
    like = built(name) if (name, version) == LATE else filled(abstract)
    loaded = so.load(released(name, version), like)
    was_dense = version == "v1" and name.startswith(("sqrt", "model"))  # And such a root stays so.
    if not (was_dense or (name in KEPT and version != "v4")):
        assert jax.tree.structure(loaded) == jax.tree.structure(like)
    assert_matches(loaded, expected, exact=not is_iterative(name))


def assert_only_the_whole_fits(name, version):
    """The skeleton takes all of a file's arrays, no more and no fewer. Nothing is compiled."""
    like = built(name) if (name, version) == LATE else filled(traced(name, version)[0])
    arrays = arrays_of(released(name, version))
    # With one more number, this is the file whose two terms each hold their own -1.
    extra = np.float32([1] if name == "function-difference" else 1)
    with pytest.raises(ValueError, match=f"left over: like takes {len(arrays)},"):
        so.load(saved([*arrays, extra]), like)
    for count in range(max(len(arrays) - 8, 0), len(arrays)):
        if len(arrays) - count == LATER.get(name):
            continue
        if version == "v1" or WHOLE.get(name) != len(arrays) - count:
            with pytest.raises(ValueError, match="cut short"):
                so.load(saved(arrays[:count]), like)
