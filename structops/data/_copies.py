"""Copies that keep samples apart from the code that would overwrite them.

A transform may edit a sample that the dataset keeps, and a source may refill the buffer of a sample
that waits for its batch.
"""

import contextlib
import copyreg
import io
import pickle
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np

from structops.data._collating.arrays import as_numpy
from structops.data._randomness import generator_types
from structops.data._transport.pickling import reduce_module

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_FLAT = _ATOMS | {np.ndarray, np.int64, np.int32, np.float64, np.float32}
_IMMUTABLE = (jax.Array, np.dtype, np.number, np.bool_, types.ModuleType)
# Below this many bytes, an array costs less to copy than its sample does to load.
_LARGE = 32 * 1024
# How many bytes of arrays, and how many samples, are watched before their user is trusted.
_TRIAL_BYTES, _TRIAL_SAMPLES = 2**25, 256
# After that, the first sample of each batch of this size or more is still watched.
_SPOT_CHECKED = 8
_DEPTH = 8  # Objects that a sample reaches through more others than this are not guarded.


def _part(place: int) -> Any:
    """In a snapshot's pickle, stands for a part that is kept outside it."""
    raise pickle.UnpicklingError("only its snapshot can read this pickle")


class _Pickler(pickle.Pickler):
    """Pickles the containers of a sample. Its arrays, and what is never copied, go into `parts`."""

    def __init__(self, file: io.BytesIO, keeps_identity: bool) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.parts: list[Any] = []
        self._keeps_identity = keeps_identity

    def reducer_override(self, obj: Any) -> Any:
        if obj is _part or type(obj) in copyreg.dispatch_table:
            return NotImplemented
        if not (_is_array(obj) or _is_shared(obj) or (self._keeps_identity and _has_identity(obj))):
            if isinstance(obj, eqx.Module):
                return reduce_module(obj)
            try:
                if not isinstance(recipe := obj.__reduce_ex__(pickle.HIGHEST_PROTOCOL), str):
                    return recipe
            except Exception:
                pass  # What has no recipe, such as a lock, is not data.
        self.parts.append(obj)
        return _part, (len(self.parts) - 1,)


class _Unpickler(pickle.Unpickler):
    parts: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.parts.__getitem__ if found is _part else found


def _is_array(obj: Any) -> bool:
    if isinstance(obj, (np.ndarray, np.void)):
        return not obj.dtype.hasobject
    if type(obj) in _FLAT:
        return False
    torch = sys.modules.get("torch")
    return isinstance(obj, memoryview) or (torch is not None and isinstance(obj, torch.Tensor))


def _is_shared(obj: Any) -> bool:
    """Whether `obj` can't change, or is code, a random generator, a sentinel or an open file."""
    cls = type(obj)
    if callable(obj) or cls is object or isinstance(obj, _IMMUTABLE + generator_types()):
        return True
    closes = hasattr(cls, "__del__") or hasattr(cls, "__exit__")
    # A copy of one of PIL's images has only the current frame of its file.
    return closes and (not hasattr(cls, "__setstate__") or getattr(obj, "is_animated", False))


def _has_identity(obj: Any) -> bool:
    """Whether `obj` equals no copy of itself, and has all its state in its `__dict__`."""
    cls, hooks = type(obj), ("__hash__", "__reduce__", "__reduce_ex__", "__getstate__", "__new__")
    is_plain = all(getattr(cls, name) is getattr(object, name) for name in hooks)
    return is_plain and bool(cls.__dictoffset__) and not getattr(cls, "__slots__", ())


def _is_constant(array: Any) -> bool:
    return isinstance(array, np.memmap) and array.mode == "r"


def _copy(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return array.copy("K")
    if isinstance(array, memoryview):
        return np.array(array).data
    return array.copy() if isinstance(array, np.void) else array.clone()


def _copy_unless_constant(array: Any) -> Any:
    return array if _is_constant(array) else _copy(array)


def _same(a: Any, b: Any) -> bool:
    """Whether two parts are one object, or arrays of the same bytes."""
    if a is b or not (_is_array(a) and _is_array(b)):
        return a is b
    try:
        a, b = (np.asarray(x) if isinstance(x, memoryview) else as_numpy(x) for x in (a, b))
    except (TypeError, RuntimeError):
        return False
    raw = lambda x: np.ascontiguousarray(x).reshape(-1).view(np.uint8)
    return (a.shape, a.dtype) == (b.shape, b.dtype) and np.array_equal(raw(a), raw(b))


def _split(value: Any, keeps_identity: bool) -> tuple[Any, list[Any]]:
    """A frame, and the parts that go into it. The commonest samples need no pickle for a frame."""
    cls = type(value)
    if cls in _ATOMS or _is_array(value):
        return None, [value]
    if cls is dict or cls is tuple:
        parts = list(value.values() if cls is dict else value)
        flat = _FLAT.issuperset(map(type, parts))
        if flat and not any(type(x) is np.ndarray and x.dtype.hasobject for x in parts):
            return list(value) if cls is dict else tuple, parts
    pickler = _Pickler(file := io.BytesIO(), keeps_identity)
    try:
        pickler.dump(value)
    except RecursionError:  # It is linked to many others, and so is no buffer.
        return None, [value]
    return file.getvalue(), pickler.parts


class Snapshot:
    """`value` as it is now, at any depth. `take` gives what is kept of each array."""

    def __init__(
        self,
        value: Any,
        take: Callable[[Any], Any] = _copy_unless_constant,
        keeps_identity: bool = False,
    ) -> None:
        self._value, self._keeps_identity = value, keeps_identity
        self._frame, parts = _split(value, keeps_identity)
        self._parts = [take(part) if _is_array(part) else part for part in parts]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._parts if isinstance(part, np.ndarray))

    @property
    def objects(self) -> list[Any]:
        """Those that were kept as they are, for their identity."""
        parts = self._parts if isinstance(self._frame, bytes) else ()
        return [part for part in parts if _has_identity(part) and not _is_shared(part)]

    def is_outdated(self) -> bool:
        frame, parts = _split(self._value, self._keeps_identity)
        return frame != self._frame or not all(map(_same, parts, self._parts))

    def restore(self) -> Any:
        if self._frame is None:
            return self._parts[0]
        if not isinstance(self._frame, bytes):
            parts = self._parts
            return (
                tuple(parts) if self._frame is tuple else dict(zip(self._frame, parts, strict=True))
            )
        unpickler = _Unpickler(io.BytesIO(self._frame))
        unpickler.parts = self._parts
        try:
            return unpickler.load()
        except Exception as error:
            raise TypeError(
                "the Loader copies a sample that might be overwritten, but could not copy a "
                f"{type(self._value).__name__}: {error!r}. Give it objects that can be unpickled."
            ) from error


def _on_copy(fn: Callable[[Any], Any], value: Any, take: Callable[[Any], Any]) -> Any:
    """`fn` of a copy of `value`. An object that may be a key stays, with its state copied."""
    copy = Snapshot(value, take, keeps_identity=True)
    if not copy.objects:
        return fn(copy.restore())
    with _copied_states(copy.objects, take) as states:
        result = fn(copy.restore())
        is_edited = any(state.is_outdated() for state in states)
        return Snapshot(result, lambda array: array).restore() if is_edited else result


@contextlib.contextmanager
def _copied_states(objects: list[Any], take: Callable[[Any], Any]) -> Iterator[list[Snapshot]]:
    own: dict[Any, dict[str, Any]] = {}
    watch = lambda a: a if isinstance(a, np.ndarray) and not a.flags.writeable else _copy(a)
    try:
        for _ in range(_DEPTH):
            level, objects = [obj for obj in dict.fromkeys(objects) if obj not in own], []
            for obj in level:
                own[obj] = vars(obj)
                state = Snapshot(own[obj], take, keeps_identity=True)
                object.__setattr__(obj, "__dict__", state.restore())
                objects += state.objects
        yield [Snapshot(vars(obj), watch, keeps_identity=True) for obj in own]
    finally:
        for obj, original in own.items():
            object.__setattr__(obj, "__dict__", original)


class Guard:
    """Calls a function that may edit its argument, on a copy of that.

    Large arrays are copied at first, and for good once the function has written to one. Until
    then it gets read-only views, and if it raises it is called again with copies.
    """

    def __init__(self) -> None:
        self._writes = False
        self._trial = _TRIAL_BYTES

    def call(self, fn: Callable[[Any], Any], value: Any) -> Any:
        if self._writes:
            return _on_copy(fn, value, _copy)
        lent: list[np.ndarray] = []
        watched: list[tuple[np.ndarray, np.ndarray]] = []

        def take(array: Any) -> Any:
            if type(array) not in (np.ndarray, np.memmap) or array.nbytes < _LARGE:
                return _copy(array)
            if array.nbytes <= self._trial:
                # Some routines ignore that an array is read-only, so the trial is on copies.
                self._trial -= array.nbytes
                watched.append((array, _copy(array)))
                return watched[-1][1]
            if "torch" in sys.modules and type(array) is np.ndarray and array.flags.writeable:
                return _copy(array)  # PyTorch has no read-only tensors, and warns of that.
            lent.append(array.view())
            lent[-1].flags.writeable = False
            return lent[-1]

        try:
            result = _on_copy(fn, value, take)
        except Exception:
            if not lent:
                raise
        else:
            self._writes = not all(_same(*pair) for pair in watched)
            return result
        result = _on_copy(fn, value, _copy)
        self._writes = True
        return result


class Refills:
    """Finds whether a source overwrites the samples that it gave before, and if so keeps copies."""

    def __init__(self) -> None:
        self._found = False
        self._bytes, self._samples = _TRIAL_BYTES, _TRIAL_SAMPLES

    def read(self, fill: Callable[[Callable[[Any], None]], Any], size: int) -> tuple[list, Any]:
        """The samples, `size` at most, that `fill(add)` adds, as they were then; and its result."""
        samples: list[Any] = []
        kept: list[Snapshot] = []
        if self._found:
            return samples, fill(lambda sample: samples.append(Snapshot(sample).restore()))
        on_trial = self._bytes > 0 and self._samples > 0
        watched = size if on_trial and size > 1 else int(size >= _SPOT_CHECKED)

        def add(sample: Any) -> None:
            samples.append(sample)
            if len(kept) < watched and (self._bytes > 0 or not kept):
                kept.append(Snapshot(sample))
                self._bytes, self._samples = self._bytes - kept[-1].nbytes, self._samples - 1

        result = fill(add)
        self._found = any(snapshot.is_outdated() for snapshot in kept)
        if self._found and len(kept) < len(samples):
            return self.read(fill, size)
        return [snapshot.restore() for snapshot in kept] if self._found else samples, result
