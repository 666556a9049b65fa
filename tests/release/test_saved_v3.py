"""Every file that version 3 saved loads, and gives the model that was saved."""

import jax.numpy as jnp
import pytest

import structops as so
from tests.release.cases import OTHER, Values
from tests.release.cases_v3 import CASES
from tests.release.helpers import archive_of, assert_loads, released

pytestmark = pytest.mark.usefixtures("quick_compile")
QUICK = {"closure", "function", "user", "sparse", "stack", "indexed", "factorize-cg-keyed"}
slower = pytest.mark.full(optimized=False)


def test_every_file_has_a_case():
    with archive_of("v3") as archive:
        assert sorted(archive.namelist()) == sorted(f"{name}.npz" for name in CASES)


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=slower) for n in CASES]
)
def test_a_file_loads(name):
    assert_loads(name, "v3")


def test_the_saved_values_still_tell_another_function():
    v = Values(OTHER)
    x, y, w, b = v.normal(3, 2), v.normal(4, 2), v.normal(2), v.normal(2)
    like = so.Kernel(lambda p, q: jnp.cos(jnp.sum(w * p) + jnp.sum(b * q)), x, y)
    with pytest.raises(ValueError, match="another model"):
        so.load(released("closure", "v3"), like)
