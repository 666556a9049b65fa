"""A dataset's large arrays and memory maps are shared with workers, copy-on-write."""

import contextlib
import mmap
import os
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from structops.data import Loader
from structops.data._transport import sharing
from structops.data._transport.pickling import ship, unship
from tests.data.helpers import mapped_file

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

GRID = np.arange(200 * 300, dtype=np.float32).reshape(200, 300)


def as_a_worker_gets(cargo):
    with contextlib.closing(sharing.Store()) as store:
        return unship(ship(cargo, [], store, files=True)[0], [], store.fds)[0]


def on_disk(path, mode="r"):
    np.save(path, GRID)
    return np.load(path, mmap_mode=mode)


@pytest.mark.parametrize("mapped", [False, True])
def test_any_view_is_shared(mapped, tmp_path):
    grid = on_disk(tmp_path / "grid.npy") if mapped else GRID
    views = [grid, grid.T, grid[::-1, 7::2], np.asarray(grid)[50:], grid.view(jnp.bfloat16)]
    views += [grid.view(">i4,<f4"), np.lib.stride_tricks.sliding_window_view(grid[3], 100)]
    for got, want in zip(as_a_worker_gets(views), views, strict=True):
        assert (type(got), got.dtype, got.shape) == (type(want), want.dtype, want.shape)
        assert got.tobytes() == want.tobytes()
        assert ("grid.npy" if mapped else "memfd:dataset") in mapped_file(got.ctypes.data)


@pytest.mark.full(optimized=False)
def test_maps_whose_file_no_longer_holds_them(tmp_path):
    changed = on_disk(tmp_path / "changed.npy", "c")
    changed[5] = -1
    replaced = on_disk(tmp_path / "replaced.npy")
    np.save(tmp_path / "new.npy", -GRID)
    os.replace(tmp_path / "new.npy", tmp_path / "replaced.npy")
    got = as_a_worker_gets([changed, replaced])
    assert_array_equal(got, [changed, GRID])
    assert "replaced.npy" in mapped_file(got[1].ctypes.data)


def test_a_map_at_an_offset_and_a_bare_map(tmp_path):
    GRID.tofile(path := tmp_path / "a b")
    late = np.memmap(path, np.float32, "r", offset=4 * 5000)
    with open(path, "rb") as file:
        bare = mmap.mmap(file.fileno(), 100, access=mmap.ACCESS_READ, offset=65536)
    got = as_a_worker_gets([late, bare])
    assert_array_equal(got[0], GRID.ravel()[5000:])
    assert got[1][:] == GRID.tobytes()[65536:65636]


def test_tensors():
    torch = pytest.importorskip("torch")
    grid = torch.tensor(GRID)
    tensors = [grid, grid.T[5:], grid.bfloat16(), grid > 9, grid[0, 0], grid.to(torch.complex64)]
    for got, want in zip(as_a_worker_gets(tensors), tensors, strict=True):
        assert got.dtype == want.dtype and torch.equal(got, want)
        assert not want.ndim or "memfd:dataset" in mapped_file(got.data_ptr())


def test_without_room_arrays_are_copied(monkeypatch):
    def full(*arguments):
        raise OSError("no space")

    monkeypatch.setattr(os, "pwrite", full)
    assert_array_equal(as_a_worker_gets(GRID), GRID)


@pytest.mark.full(optimized=False)
def test_what_a_worker_writes_stays_its_own(tmp_path):
    arrays = (GRID.copy(), on_disk(tmp_path / "grid.npy", "r+"))

    def overwrite(index, rng):
        seen = [(float(array[1, 0]), mapped_file(array.ctypes.data)) for array in arrays]
        for array in arrays:
            array[...] = -1
        return seen

    with Loader(range(2), 1, collate=list, transform=overwrite, workers=2) as loader:
        (first,), (second,) = loader
    assert first == second and [value for value, _ in first] == [300, 300]
    assert "memfd:dataset" in first[0][1] and "grid.npy" in first[1][1]
    assert_array_equal([*arrays, np.load(tmp_path / "grid.npy")], [GRID] * 3)
