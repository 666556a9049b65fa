"""Every file that version 1 saved loads, and gives the matrix that was saved."""

import equinox as eqx
import jax
import numpy as np
import pytest

import structops as so
from structops._storage import derived, matching
from structops._storage.version1 import Version1
from tests.release.cases import CASES, CHANGING, SAVED, STABLE, Values, formulas, ragged_batches
from tests.release.helpers import (
    archive_of,
    arrays_of,
    assert_loads_unchanged,
    assert_matches,
    built,
    filled,
    is_iterative,
    released,
    saved,
    traced,
)

pytestmark = pytest.mark.usefixtures("quick_compile")


def test_every_file_has_a_case():
    with archive_of("v1") as archive:
        assert sorted(archive.namelist()) == sorted(f"{name}.eqx" for name in CASES)


@pytest.mark.parametrize("name", STABLE)
def test_unchanged_leaves_load_by_equinox_too(name):
    assert_loads_unchanged(name, "v1")


# Making a factor again is mostly compiling, so `make test` does it for one case of each kind. It
# still matches every file against its skeleton, in the last two tests.
QUICK = {
    *("hidden-arrays", "factorize-cg-keyed", "factorize-woodbury", "factorize-rule-module"),
    *("factorize-inducing", "inv-inducing", "sqrt-inducing", "sqrt-linear-stack"),
    *("sqrt-ragged-noise", "sqrt-shifted-kron"),
}


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.full) for n in CHANGING]
)
def test_changing_leaves_are_migrated(name):
    like, expected = traced(name)
    like = built(name) if name == "hidden-arrays" else filled(like)
    loaded = so.load(released(name), like)
    if not name.startswith(("sqrt", "model")):  # A dense root stays one.
        assert jax.tree.structure(loaded) == jax.tree.structure(like)
    assert_matches(loaded, expected, exact=not is_iterative(name))


@pytest.mark.parametrize("load", [so.load, eqx.tree_deserialise_leaves])
def test_kernels(load):
    x, expected = formulas(Values(SAVED))
    loaded = load(released("kernels"), built("kernels"))
    found = jax.jit(lambda ks: [so.Kernel(k, x).to_dense() for k in ks])(loaded)
    for matrix, (name, (_, wanted)) in zip(found, expected.items(), strict=True):
        np.testing.assert_allclose(matrix, wanted, rtol=1e-5, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("load", [so.load, eqx.tree_deserialise_leaves])
def test_ragged(load):
    loaded = load(released("ragged"), built("ragged"))
    np.testing.assert_equal([r.to_list() for r in loaded], ragged_batches(Values(SAVED))[1])


@pytest.mark.full(optimized=False)
@pytest.mark.parametrize("name", [*STABLE, *CHANGING])
def test_a_file_that_is_cut_short_or_too_long_raises(name):
    like, arrays = filled(traced(name)[0]), arrays_of(released(name))
    for count in range(max(len(arrays) - 8, 0), len(arrays)):
        with pytest.raises(ValueError, match=r"cut short|does not fit"):
            so.load(saved(arrays[:count]), like)
    with pytest.raises(ValueError, match=r"left over|does not fit"):
        so.load(saved([*arrays, np.float32(1)]), like)


@pytest.mark.parametrize(
    "name", [n for n in CASES if n.startswith(("fact", "inv", "sqrt", "model"))]
)
def test_every_factor_of_version_1_can_be_skipped(name, monkeypatch):
    """So any of them may change. Here none of today's derived leaves fits."""
    read = matching.Reader._with_derived

    def only_skipping(reader, owner, at, path):
        children, _ = matching._one_level(owner, path)
        starts = reader._in_turn(children[: derived.count_given(owner)], at, list)
        old = Version1(reader.arrays, lambda part, i: set(reader.read(part, i, path)), owner)
        ends = old.derived(set(starts))
        return {end: r for end, r in read(reader, owner, at, path).items() if end in ends}

    monkeypatch.setattr(matching.Reader, "_with_derived", only_skipping)
    arrays = arrays_of(released(name))
    assert len(arrays) in matching.Reader(arrays, False).read(traced(name)[0], 0, "like")
