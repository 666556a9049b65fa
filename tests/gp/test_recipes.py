"""Each recipe of the manual runs by itself, and finds what it should."""

import pathlib
import re

import jax
import numpy as np
import pytest

PAGE = pathlib.Path(__file__).parents[2] / "docs" / "recipes.md"
SHARED, *BLOCKS = re.findall(r"^```python\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE)
RECIPES = dict(zip(re.findall(r"^## (.*)", PAGE.read_text(), re.MULTILINE), BLOCKS, strict=True))


@pytest.mark.full(optimized=False)
@pytest.mark.usefixtures("quick_compile")
@pytest.mark.parametrize("title", RECIPES)
def test_recipe(title):
    if "NNX" in title:  # A new JAX can be ahead of it.
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    found = {"__name__": "recipe"}
    with jax.numpy_dtype_promotion("standard"):  # As users write, and as NumPyro's sampler needs.
        exec(SHARED + RECIPES[title], found)
    truth = np.sin(found["new"])
    if "Laplace" in title:
        clear = np.abs(truth) > 0.5
        assert np.all(
            np.where(truth > 0, found["probability"], 1 - found["probability"])[clear] > 0.7
        )
    elif "optimisation" in title:
        assert (
            abs(found["best"] - found["grid"][np.argmax(found["objective"](found["grid"]))]) < 0.05
        )
        assert found["propose"]._cache_size() == 1
    elif "NUTS" in title:
        assert 0.005 < found["noise"] < 0.02
    else:
        assert np.sqrt(np.mean((found["estimate"] - truth) ** 2)) < 0.1
    if "NNX" in title:
        assert abs(found["model"].kernel.lengthscale[...] - 2) > 0.01
