"""Every file that version 2 saved loads, and gives the model that was saved."""

import pathlib

import numpy as np
import pytest

import structops as so
from tests.release.cases_v2 import CASES, DICTS
from tests.release.helpers import (
    archive_of,
    assert_loads,
    assert_matches,
    assert_only_the_whole_fits,
    filled,
    released,
    traced,
)

pytestmark = pytest.mark.usefixtures("quick_compile")
QUICK = {"oscillator", "fields", "outputs", "entries", "band", "factorize-band", "inv-vecchia"}
QUICK |= {"posterior-dense"}
APART = {"vast", "inv-conditional"}
slower = pytest.mark.full(optimized=False)


def test_every_file_has_a_case():
    with archive_of("v2") as archive:
        assert sorted(archive.namelist()) == sorted(f"{name}.eqx" for name in CASES)


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=slower) for n in CASES if n not in APART]
)
def test_a_file_loads(name):
    assert_loads(name, "v2")


@slower
@pytest.mark.parametrize("name", DICTS)
def test_a_dict_of_arrays_loads(name):
    like, expected = traced(name, "v2")
    with np.load(pathlib.Path(__file__).parent / "v2" / f"{name}.npz") as arrays:
        assert_matches(so.interop.from_arrays(like, arrays), expected, exact=False)


@slower
def test_the_inverse_of_a_posterior_covariance_loads():
    like, expected = traced("inv-conditional", "v2")
    loaded = so.load(released("inv-conditional", "v2"), like)
    np.testing.assert_allclose(so.logdet(loaded), np.linalg.slogdet(expected)[1], 1e-4)
    assert_matches(so.inv(loaded), np.linalg.inv(expected))


@slower
def test_a_factor_with_an_iterative_fallback_loads():
    like, s = traced("vast", "v2")
    loaded, n = so.load(released("vast", "v2"), filled(like)), 24_000
    np.testing.assert_allclose(loaded.solve(np.ones(n, np.float32)), 1 / (s + n / 4096), 1e-3)
    np.testing.assert_allclose(loaded.logdet(), (n - 1) * np.log(s) + np.log(s + n / 4096), 1e-4)


@slower
@pytest.mark.parametrize("name", CASES)
def test_a_file_that_is_cut_short_or_too_long_raises(name):
    assert_only_the_whole_fits(name, "v2")
