"""Every file that version 4 saved loads, and so do earlier files of what it holds otherwise."""

import io

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import structops as so
from tests.release.cases import OTHER, Values
from tests.release.cases_v4 import CASES
from tests.release.helpers import archive_of, assert_loads, assert_matches, released, saved, traced

pytestmark = pytest.mark.usefixtures("quick_compile")
slower = pytest.mark.full(optimized=False)


def test_every_file_has_a_case():
    with archive_of("v4") as archive:
        assert sorted(archive.namelist()) == sorted(f"{name}.npz" for name in CASES)


@pytest.mark.parametrize(
    "name", [n if n == "gram" else pytest.param(n, marks=slower) for n in CASES]
)
def test_a_file_loads(name):
    assert_loads(name, "v4")


@slower
@pytest.mark.parametrize("version", ["v2", "v3", "v4"])
def test_a_constant_comes_from_the_file(version):
    like, (abstract, expected) = CASES["constants"](Values(OTHER))[0], traced("constants", version)
    loaded = so.load(released("constants", version), like)
    assert_matches(loaded, expected)
    assert (jax.tree.structure(loaded) == jax.tree.structure(abstract)) == (version == "v4")


def test_a_trained_minus_one_and_its_moments_stay_leaves():
    a = so.Dense(jnp.eye(2))
    earlier = [jnp.asarray(scale) * a for scale in (-1.0, 0.25)]
    model, moments = so.load(saved(earlier), [-a, -a])
    assert eqx.tree_equal([model, moments], earlier)


def test_halves_that_were_trained_apart_need_a_plain_product():
    a, b = so.Dense(jnp.eye(2)), so.Dense(jnp.ones((2, 2)))
    file = io.BytesIO()
    so.save(file, a @ b)
    for each in (file, saved(a @ b)):
        with pytest.raises(ValueError, match="another model"):
            so.load(io.BytesIO(each.getvalue()), a.T @ a)
        np.testing.assert_array_equal(so.load(io.BytesIO(each.getvalue()), b @ b), b)
