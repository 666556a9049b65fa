"""Arrays that workers map copy-on-write, in place of unpickling a copy each.

An array that lies in a mapped file is sent as its place in that file. Any other large array is
written once to a `Store`, a file in memory that all workers map.
"""

import bisect
import contextlib
import ctypes
import functools
import io
import mmap
import os
import re
import stat
import sys
import tempfile
from typing import IO, Any, NamedTuple

import numpy as np

from structops.data._transport.memory import ALIGNMENT, Block, Owner, map_block

# Less than a page is not worth sharing.
SMALLEST = 4096
# An entry of /proc/self/smaps: addresses, offset, inode, path, and the kB that the file lacks.
_ENTRY = re.compile(
    r"^(\w+)-(\w+) \S+ (\w+) \S+ (\d+) +(/[^\n]*)\n.*?^Anonymous: +(\d+).*?^Swap: +(\d+)",
    re.MULTILINE | re.DOTALL,
)


class Store:
    """A nameless file that grows at its end. It is made on the first write."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._size = 0
        self.added: list[tuple[int | None, int]] = []  # The offset and size of each buffer.

    @property
    def fds(self) -> list[int]:
        return [self._file.fileno()] if self._file and self._size else []

    def add(self, data: Any) -> int | None:
        """Append a buffer of bytes, and return its offset, or `None` if there is no room."""
        offset = -(-self._size // ALIGNMENT) * ALIGNMENT
        rest, end = memoryview(data), offset
        try:
            self._file = self._file or _nameless_file()
            while rest:
                written = os.pwrite(self._file.fileno(), rest[: 1 << 30], end)
                rest, end = rest[written:], end + written
        except OSError:
            self.added.append((None, 0))
            return None
        self._size = end
        self.added.append((offset, end - offset))
        return offset

    @functools.cached_property
    def contents(self) -> Block:
        """What the file holds, once nothing more is added."""
        return map_block(self.fds[0], self._size, private=True)

    def close(self) -> None:
        if self._file:
            self._file.close()
        vars(self).pop("contents", None)


class ChangedError(Exception):
    """What was given to a `Replay` is not what its store was given."""


class Replay(Store):
    """Takes the same buffers as `store` did, and compares them in place of writing them."""

    def __init__(self, store: Store) -> None:
        super().__init__()
        self._store, self._expected = store, iter(store.added)

    def add(self, data: Any) -> int | None:
        offset, size = next(self._expected, (0, -1))
        if offset is None:
            return None
        if size < 0 or not _are_equal(self._store.contents[offset : offset + size], data):
            raise ChangedError
        return offset


class Comparison(io.RawIOBase):
    """A file that compares what is written to it with the bytes `expected`, and keeps nothing."""

    def __init__(self, expected: Any) -> None:
        self._rest, self._differs = np.frombuffer(expected, np.uint8), False

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        size = memoryview(data).nbytes
        self._differs = self._differs or not _are_equal(self._rest[:size], data)
        self._rest = self._rest[size:]
        return size

    @property
    def is_equal(self) -> bool:
        return not (self._differs or self._rest.size)


@functools.cache
def _memcmp() -> Any:
    compare = ctypes.CDLL(None).memcmp
    compare.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]
    return compare


def _are_equal(old: Block, data: Any) -> bool:
    new = np.frombuffer(data, np.uint8)
    return new.size == old.size and not _memcmp()(old.ctypes.data, new.ctypes.data, new.size)


def _nameless_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("dataset"), "rb+", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


class _Region(NamedTuple):
    """A mapped part of a file, with the paths that may lead to it. It unpickles as its bytes."""

    address: int
    size: int
    offset: int
    inode: int
    paths: list[str]

    def __reduce__(self) -> tuple[Any, ...]:
        return _map_file, (self.paths, self.inode, self.offset, self.size)


def _open(paths: list[str], inode: int) -> IO[bytes]:
    for path in paths:
        with contextlib.suppress(OSError):
            status = os.stat(path)
            if status.st_ino == inode and stat.S_ISREG(status.st_mode):
                return open(path, "rb")
    raise FileNotFoundError(f"{paths[-1]}, which the dataset maps, has been removed or replaced")


def _map_file(paths: list[str], inode: int, offset: int, size: int) -> Block:
    with _open(paths, inode) as file:
        return map_block(file.fileno(), size, offset=offset, private=True)


def _mmap_file(paths: list[str], inode: int, offset: int, size: int, position: int) -> mmap.mmap:
    with _open(paths, inode) as file:
        mapped = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY, offset=offset)
    mapped.seek(position)
    return mapped


def _regions() -> list[_Region]:
    """This process's mapped files by address, but for those that it has changed in private."""
    try:
        with open("/proc/self/smaps", "rb") as file:
            entries = _ENTRY.findall(os.fsdecode(file.read()))
        descriptors = [entry.path for entry in os.scandir(f"/proc/{os.getpid()}/fd")]
    except OSError:
        return []
    # A map usually keeps a descriptor, which leads to the file whatever becomes of its name.
    opened: dict[str, list[str]] = {}
    for link in descriptors:
        with contextlib.suppress(OSError):
            opened.setdefault(os.readlink(link), []).append(link)
    return [
        _Region(
            int(start, 16),
            int(stop, 16) - int(start, 16),
            int(offset, 16),
            int(inode),
            [*opened.get(path, []), path],
        )
        for start, stop, offset, inode, path, changed, swapped in entries
        if changed == swapped == "0"
    ]


def _view(block: Block, offset: int, cls: type, writeable: bool, *layout: Any) -> np.ndarray:
    shape, dtype, strides = layout
    array: np.ndarray = np.ndarray(shape, dtype, block, offset, strides).view(cls)
    array.flags.writeable = writeable
    return array


def _tensor(raw: np.ndarray, dtype: Any) -> Any:
    import torch

    return torch.from_numpy(raw).view(dtype)


class Sharer:
    """Recipes for pickle that put arrays in `store`, or with `files`, leave them in their file."""

    def __init__(self, store: Store, files: bool) -> None:
        self._store, self._files = store, files
        self._opens: dict[int, bool] = {}

    @functools.cached_property
    def _regions(self) -> list[_Region]:
        return _regions() if self._files else []

    def reduce(self, obj: Any) -> Any:
        """The recipe for `obj`, or `NotImplemented` if it should be pickled as usual."""
        if type(obj) in (np.ndarray, np.memmap, np.recarray):
            return self._reduce_array(obj)
        if type(obj) is mmap.mmap:
            address = np.frombuffer(obj, np.uint8).ctypes.data
            if region := self._region(address, address + len(obj)):
                offset = region.offset + address - region.address
                return _mmap_file, (region.paths, region.inode, offset, len(obj), obj.tell())
        torch = sys.modules.get("torch")
        if torch is not None and type(obj) is torch.Tensor and not vars(obj):
            # Integers of the same size stand for any type. NumPy refuses unusual tensors.
            with contextlib.suppress(TypeError, RuntimeError, AttributeError):
                if not (obj.requires_grad or obj.is_quantized):
                    raw = obj.view(getattr(torch, f"int{8 * obj.element_size()}")).numpy()
                    return _tensor, (raw, obj.dtype)
        return NotImplemented

    def _reduce_array(self, array: np.ndarray) -> Any:
        root = array
        while isinstance(root.base, np.ndarray):
            root = root.base
        foreign, small = root.base is not None, array.nbytes < SMALLEST
        if array.dtype.hasobject or not array.nbytes or (small and not foreign):
            return NotImplemented
        low, high = np.lib.array_utils.byte_bounds(array)
        # Sliding windows and broadcast arrays take less memory than their elements would.
        writeable = array.flags.writeable or high - low >= array.nbytes
        source: Any = self._region(low, high) if foreign else None
        if source is not None:
            offset = array.ctypes.data - source.address
        elif small:
            return NotImplemented
        else:
            if high - low > array.nbytes:
                array = array.copy()
                low, high = np.lib.array_utils.byte_bounds(array)
            start = self._store.add(np.asarray(Owner(low, high - low, keep=array)))
            if start is None:
                return NotImplemented
            source, offset = self._store, start + array.ctypes.data - low
        layout = array.shape, array.dtype, array.strides
        return _view, (source, offset, type(array), writeable, *layout)

    def _region(self, low: int, high: int) -> _Region | None:
        """The region that holds these addresses, if there is one and its file can be opened."""
        place = bisect.bisect_right(self._regions, low, key=lambda region: region.address) - 1
        if place < 0 or high > (region := self._regions[place]).address + region.size:
            return None
        if place not in self._opens:
            self._opens[place] = False
            with contextlib.suppress(OSError), _open(region.paths, region.inode):
                self._opens[place] = True
        return region if self._opens[place] else None
