"""Every file that version 2 saved loads, and gives the matrix that was saved."""

import pytest

from tests.release.cases_v2 import CASES
from tests.release.helpers import archive_of, assert_loads_unchanged

pytestmark = pytest.mark.usefixtures("quick_compile")
QUICK = {"oscillator", "fields", "outputs", "entries", "band", "factorize-band", "inv-vecchia"}
slower = pytest.mark.full(optimized=False)


def test_every_file_has_a_case():
    with archive_of("v2") as archive:
        assert sorted(archive.namelist()) == sorted(f"{name}.eqx" for name in CASES)


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=slower) for n in CASES]
)
def test_unchanged_leaves_load_by_equinox_too(name):
    assert_loads_unchanged(name, "v2")
