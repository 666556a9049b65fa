"""Float64 fields that float32 can't tell apart are refused, and ordinary ones pass."""

import functools

import jax
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_array_equal

from structops.data import Loader, collate

pytestmark = pytest.mark.filterwarnings("error")
HOURS = 2_460_000 + np.arange(200) / 24
NOISE = np.random.default_rng(0).normal(size=(600, 50))


@pytest.mark.parametrize(
    ("values", "batch_size", "options"),
    [
        (HOURS, 16, {}),
        (HOURS, 1, {}),
        (HOURS[:2].tolist(), 2, {"collate": functools.partial(collate, num_segments=8)}),
        (2_460_000 + np.arange(8760) / 24, 32, {"shuffle": True}),
        (1.7e9 + np.add.outer(np.arange(100) * 3e5, [0, 60]).ravel(), 32, {}),
        (np.c_[NOISE[:200], HOURS], 8, {}),
        (HOURS + 1000 * np.arange(4)[:, None], 4, {}),
        ([HOURS[:3], HOURS[:9]], 2, {"collate": functools.partial(collate, pad={"t": -1})}),
        ([HOURS], 1, {"collate": functools.partial(collate, ragged="t", capacity=900)}),
        (np.r_[NOISE[:, 0], HOURS[:40]], 40, {}),
        (1 + 1e-9 * np.arange(8), 8, {}),
        (1e-60 * np.arange(1, 5), 4, {}),
    ],
)
def test_values_that_merge_are_refused(values, batch_size, options):
    loader = Loader([{"t": value} for value in values], batch_size, **options)
    with pytest.raises(ValueError, match=r"field 't.*float32.*jax_enable_x64"):
        list(loader)


@pytest.mark.parametrize(
    "values",
    [
        NOISE,
        NOISE.reshape(600, 5, 10),
        293.15 + NOISE[:, :3],
        -122.4 + 0.02 * NOISE[:, 0],
        np.exp(15 + NOISE[:, 0]),
        np.exp(-100 * NOISE**2),
        scipy.special.expit(30 * NOISE[:, :4]),
        scipy.special.expit(np.arange(50) + NOISE),
        scipy.special.softmax(NOISE, axis=1).sum(axis=1),
        np.where(NOISE[:, 0] > 0, 0.1, np.float32(0.1)),
        np.where(NOISE[:, :2] > 0, np.nan, np.inf),
        np.full(40, HOURS[1]),
        HOURS - HOURS[0],
    ],
)
def test_ordinary_values_are_rounded_silently(values):
    for batch_size in (2, 64):
        part = values[: 20 * batch_size]
        assert_array_equal(np.concatenate(list(Loader(part, batch_size))), part.astype(np.float32))


def test_dates_are_kept_with_64_bits():
    with jax.enable_x64(True):
        assert_array_equal(next(iter(Loader(HOURS, 200))), HOURS)


def test_ordinary_measurements_may_merge():
    steps, t = np.random.default_rng(0).normal(size=2000), np.linspace(-20, 20, 2000)
    for values in (np.tanh(t + 20), 300 + np.exp(-t - 20), 101325 + steps.cumsum(), np.exp(-t * t)):
        assert np.array_equal(np.concatenate(list(Loader(values, 32))), values.astype("f"))
