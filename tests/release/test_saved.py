"""Every file that version 1 saved loads, and gives the matrix that was saved."""

import equinox as eqx
import jax
import numpy as np
import pytest

import structops as so
from tests.release.cases import CASES, CHANGING, SAVED, STABLE, Values, formulas, ragged_batches
from tests.release.helpers import (
    archive_of,
    assert_loads,
    assert_only_the_whole_fits,
    built,
    released,
)

pytestmark = pytest.mark.usefixtures("quick_compile")


def test_every_file_has_a_case():
    with archive_of("v1") as archive:
        assert sorted(archive.namelist()) == sorted(f"{name}.eqx" for name in CASES)


# Making a factor again is mostly compiling, so `make test` does it for one case of each kind.
QUICK = {
    *(name for name in STABLE if not name.startswith(("factorize", "inv", "sqrt"))),
    *("hidden-arrays", "factorize-cg-keyed", "factorize-woodbury", "factorize-rule-module"),
    *("inv-inducing", "inv-lu-transposed", "sqrt-inducing", "sqrt-linear-stack"),
    *("sqrt-ragged-noise", "sqrt-shifted-kron"),
}
slower = pytest.mark.full(optimized=False)


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=slower) for n in STABLE | CHANGING]
)
def test_a_file_loads(name):
    assert_loads(name, "v1")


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


@slower
@pytest.mark.parametrize("name", STABLE | CHANGING)
def test_a_file_that_is_cut_short_or_too_long_raises(name):
    assert_only_the_whole_fits(name, "v1")
