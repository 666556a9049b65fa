import jax
import pytest

from structops.kernels._engine import distance as _distance
from structops.kernels._engine import loop as _tiling
from structops.kernels._engine import products as _engine


@pytest.fixture(scope="module")
def small_tiles():
    """Tiles of 32 × 32, so that a few dozen points take every path that thousands would.

    XLA's optimisations are off meanwhile, to compile faster. `test_scale.py` runs with them.
    """
    previous = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    with pytest.MonkeyPatch.context() as patch:
        area = "CPU_AREA" if jax.default_backend() == "cpu" else "ACCELERATOR_AREA"
        patch.setattr(_tiling, area, 32**2)
        patch.setattr(_distance, "_SMALL_TILE", 8**2)
        patch.setattr(_distance, "_BLOCK", 2**10)
        patch.setattr(_engine, "_MIN_TRIANGLE", 40)
        yield
    jax.config.update("jax_disable_most_optimizations", previous)
    jax.clear_caches()
