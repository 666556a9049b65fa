"""What the tests and the docstrings' examples share."""

import gc
import os

import jax
import optax
import pytest


def pytest_addoption(parser):
    parser.addoption("--part", default="1/1", help="i/n: run every n-th test, from the i-th")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    first, step = map(int, config.getoption("part").split("/"))
    items[:] = items[first - 1 :: step]


def pytest_configure(config):
    if config.getoption("markexpr") in ("not full", "full(optimized=False)"):
        _make_promotion_strict()
        _take_older_code_generator()
    # Optax's Adam raises a float to an integer power, which strict promotion refuses.
    optax.tree.bias_correction = jax.numpy_dtype_promotion("standard")(optax.tree.bias_correction)


def pytest_collection_finish():
    """Tracing makes many objects, and each full collection would visit all that is imported."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


def _make_promotion_strict():
    """The environment carries it to the processes that tests start."""
    for name, value in (
        ("jax_numpy_rank_promotion", "raise"),
        ("jax_numpy_dtype_promotion", "strict"),
    ):
        jax.config.update(name, value)
        os.environ[name.upper()] = value


def _take_older_code_generator():
    """Where no test wants the optimiser, take XLA's older code generator, which is twice as quick.

    XLA aborts on a flag that it doesn't know, so only a version that has these gets them.
    """
    if jax.__version__.startswith("0.10."):
        flags = os.environ.get("XLA_FLAGS", "")
        quick = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
        os.environ["XLA_FLAGS"] = f"{flags} {quick}".strip()


@pytest.fixture
def cpu_only():
    """For a test of what only the CPU's programs or memory show."""
    if jax.default_backend() != "cpu":
        pytest.skip("this holds on the CPU")


@pytest.fixture
def exact_products():
    """For a test whose own products are in JAX, which a GPU would round to fewer digits."""
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture
def quick_compile(request):
    """Skip XLA's optimisations, which are most of the time of a test on small arrays.

    A test that is marked `full` keeps them, unless the mark is `full(optimized=False)`.
    """
    full = request.node.get_closest_marker("full")
    quick = full is None or not full.kwargs.get("optimized", True)
    jax.config.update("jax_disable_most_optimizations", quick)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def unoptimised(quick_compile):
    """Skip them in a `full` test too, if it is slow for the size of its program alone."""
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(autouse=True)
def _quick_examples(request):
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("quick_compile")
