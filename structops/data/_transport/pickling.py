"""Sending a job to a worker, and its results back.

cloudpickle copies the classes of a script or a notebook by value. The copies are strangers to the
worker's JAX, and sending one back would overwrite the methods of the original. So the job carries
a list of its classes: the worker registers the pytrees among them, and results refer to a class
by its place in the list. The samples of a stream travel as the job does, and add to that list.
"""

import dataclasses
import functools
import io
import os
import pickle
import sys
import types
from typing import Any, NamedTuple

import cloudpickle
import equinox as eqx
import jax
import numpy as np

from structops.data._collating.samples import UNREGISTERED
from structops.data._randomness import has_random_state
from structops.data._transport.memory import map_block
from structops.data._transport.sharing import (
    SMALLEST,
    ChangedError,
    Comparison,
    Replay,
    Sharer,
    Store,
)

# A longer pickle goes into the store, so that sending it never waits for a busy worker.
_LONGEST_MESSAGE = 8 * 1024
# Bytes are compared this many at a time, while they are still in the cache.
_CHUNK = 128 * 1024


def _importable(module: types.ModuleType) -> bool:
    """Whether a fresh interpreter would find `module`, unlike one that was run from a file."""
    file = str(getattr(module, "__file__", None))
    if not file.endswith(".py"):
        return True
    parts, path = module.__name__.split("."), None
    try:
        for depth in range(1, len(parts) + 1):
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            specs = (finder.find_spec(".".join(parts[:depth]), path) for finder in finders)
            spec = next(filter(None, specs))
            path = spec.submodule_search_locations or []
    except (StopIteration, AttributeError, KeyError):
        # The last two come from a namespace package whose parent is only a stand-in.
        return False
    return os.path.realpath(str(spec.origin)) == os.path.realpath(file)


def reduce_module(module: eqx.Module) -> Any:
    """How to pickle a Module so that its copy can be freed.

    The usual recipe calls `Module.__new__`, which holds on to its result until `__init__` ends.
    Unpickling never calls `__init__`, so every batch would stay alive for ever.
    """
    recipe = module.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    if getattr(recipe[0], "__name__", None) == "__newobj__" and len(recipe[1]) == 1:
        return (object.__new__, *recipe[1:])
    return recipe


class _FieldRecipe:
    """Unpickles as a new field of an `eqx.Module`."""

    def __init__(self, field: dataclasses.Field[Any]) -> None:
        self._static = field.metadata.get("static", False)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(eqx.field, static=self._static, kw_only=True), ()


def _stand_in_init(self: object) -> None:
    """Tells equinox that a class has its own `__init__`, until the real one is set."""


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, eqx.Module):
            return reduce_module(obj)
        recipe = super().reducer_override(obj)
        if recipe is not NotImplemented and isinstance(obj, type) and issubclass(obj, eqx.Module):
            # cloudpickle creates a class empty and fills it in later, but equinox reads the fields
            # at creation: the copy would be a pytree without leaves. So they go in from the start.
            namespace = next(argument for argument in recipe[1] if isinstance(argument, dict))
            fields = {field.name: _FieldRecipe(field) for field in dataclasses.fields(obj)}
            namespace.update(fields, __annotations__=dict.fromkeys(fields, Any))
            if "__init__" in vars(obj) and not vars(obj)["__dataclass_params__"].init:
                namespace["__init__"] = _stand_in_init
        return recipe


def _known(place: int) -> Any:
    """In a pickle, stands for a class that the worker has already, for the store at -1, or
    at -2 for the contents of the small arrays.
    """
    raise pickle.UnpicklingError("only a Loader's worker can read this pickle")


class _JobUnpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, known: list[Any]) -> None:
        super().__init__(file)
        self._known = known

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._known.__getitem__ if found is _known else found


def _small_array(file: io.BytesIO, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    array = np.empty(shape, dtype)
    file.readinto(array.reshape(-1).view(np.uint8).data)
    return array


def _is_open(obj: Any) -> bool:
    """Whether `obj` is a file, a connection or the like, which can't be pickled."""
    if isinstance(obj, type) or not hasattr(type(obj), "close"):
        return False
    try:
        obj.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    except Exception:
        return not isinstance(obj, io.TextIOWrapper | types.GeneratorType)
    return False


class _JobPickler(_Pickler):
    """Writes the contents of small arrays to `small`, one after another, and the rest to `file`."""

    def __init__(
        self, file: Any, small: Any, known: list[type], store: Store, files: bool, again: bool
    ) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._again, self._write = again, small.write
        recipe = lambda *form: (functools.partial(_small_array, small, *form), ())
        self._recipe = functools.cache(recipe)
        self.random: list[Any] = []
        self._places = {id(cls): place for place, cls in enumerate(known)}
        self._places |= {id(store): -1, id(small): -2}
        self._sharer = Sharer(store, files)
        self.classes: dict[int, type] = {}
        self.by_value: list[types.ModuleType] = []
        self._seen = {"__main__", *cloudpickle.list_registry_pickle_by_value()}

    def reducer_override(self, obj: Any) -> Any:
        # A dataset may have millions of these, and is pickled for each epoch.
        plain = type(obj) is np.ndarray and obj.base is None and obj.nbytes < SMALLEST
        if plain and (dtype := obj.dtype).kind in "biufc":
            self._write(obj.tobytes())
            return self._recipe(obj.shape, dtype)
        if id(obj) in self._places:
            return _known, (self._places[id(obj)],)
        if (recipe := self._sharer.reduce(obj)) is not NotImplemented:
            return recipe
        if self._again and _is_open(obj):
            # The loop's process has since opened it on first use, and so will the worker.
            return type(None), ()
        if has_random_state(obj):
            self.random.append(obj)
        if isinstance(obj, type):
            self.classes[id(obj)] = obj
        if isinstance(obj, type | types.FunctionType) and obj.__module__ not in self._seen:
            self._seen.add(obj.__module__)
            module = sys.modules.get(obj.__module__)
            if module is not None and not _importable(module):
                cloudpickle.register_pickle_by_value(module)
                self.by_value.append(module)
        return super().reducer_override(obj)


def _give_up(cls: type) -> None:
    UNREGISTERED.add(cls)


def _registration(cls: type) -> tuple[Any, ...] | None:
    """A call that would register `cls` as the pytree it is here, or else note that it is one."""
    if not jax.tree_util.is_tree_node(cls):
        return None
    if hasattr(cls, "tree_unflatten"):
        if hasattr(cls, "tree_flatten_with_keys"):
            return (jax.tree_util.register_pytree_with_keys_class, cls)
        return (jax.tree_util.register_pytree_node_class, cls)
    if not dataclasses.is_dataclass(cls):
        return (_give_up, cls)
    # Flattening an instance whose fields hold their own names tells data from static fields.
    names = [field.name for field in dataclasses.fields(cls) if field.init]
    try:
        probe = object.__new__(cls)
        for name in names:
            object.__setattr__(probe, name, name)
        data = jax.tree.leaves(probe)
    except Exception:
        return (_give_up, cls)
    static = [name for name in names if name not in data]
    return (jax.tree_util.register_dataclass, cls, data, static)


class Shipment(NamedTuple):
    """A pickle for a worker, the contents of its small arrays, and how many new classes it brings.

    Each of the first two may be a place in the store.
    """

    data: bytes | slice
    small: bytes | slice
    classes: int


def ship(
    cargo: object, known: list[type], store: Store, files: bool, again: bool = False
) -> tuple[Shipment, list[type]]:
    """A job or samples for a worker that has the `known` classes, and the other classes in it.

    Large arrays go into `store`. With `files`, those in mapped files stay there. If the cargo
    is sent `again`, files and connections that it has opened since become `None`.
    """
    file, small = io.BytesIO(), io.BytesIO()
    classes = _dump(cargo, _JobPickler(file, small, known, store, files, again))
    return Shipment(_placed(file, store), _placed(small, store), len(classes)), classes


def _placed(file: io.BytesIO, store: Store) -> bytes | slice:
    data = file.getvalue()
    start = store.add(data) if len(data) > _LONGEST_MESSAGE else None
    return data if start is None else slice(start, start + len(data))


def _dump(cargo: object, pickler: _JobPickler) -> list[type]:
    try:
        pickler.dump(cargo)
        classes = list(pickler.classes.values())
        pickler.dump((classes, [_registration(cls) for cls in classes], list(pickler.random)))
    finally:
        for module in pickler.by_value:
            cloudpickle.unregister_pickle_by_value(module)
    return classes


def is_shipped(job: object, shipment: Shipment, store: Store) -> bool:
    """Whether `job` is still what went into `shipment` and `store`, to the last byte."""
    sent = [store.contents[part] if isinstance(part, slice) else part for part in shipment[:2]]
    file, small = (io.BufferedWriter(Comparison(part), _CHUNK) for part in sent)
    try:
        _dump(job, _JobPickler(file, small, [], Replay(store), files=True, again=True))
    except ChangedError:
        return False
    return all(writer.detach().is_equal for writer in (file, small))  # type: ignore[attr-defined]


def unship(
    shipment: Shipment, known: list[type], fds: list[int]
) -> tuple[Any, list[type], list[Any]]:
    """The cargo, this process's versions of its new classes, and its generators and keys.

    `fds` has the store, if any.
    """
    store: Any = map_block(fds[0], os.fstat(fds[0]).st_size, private=True) if fds else None
    file, small = (io.BytesIO(store[p] if isinstance(p, slice) else p) for p in shipment[:2])
    unpickler = _JobUnpickler(file, [*known, small, store])
    cargo = unpickler.load()
    classes, registrations, random = unpickler.load()
    for cls, call in zip(classes, registrations, strict=True):
        if call is not None and not jax.tree_util.is_tree_node(cls):
            call[0](*call[1:])
    return cargo, classes, random


class _ResultPickler(_Pickler):
    def __init__(self, file: io.BytesIO, known: list[Any]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._places = {id(obj): place for place, obj in enumerate(known)}

    def persistent_id(self, obj: Any) -> int | None:
        return self._places.get(id(obj))


class _ResultUnpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, known: list[Any]) -> None:
        super().__init__(file)
        self._known = known

    def persistent_load(self, place: int) -> Any:
        return self._known[place]


def dump_result(result: object, known: list[Any]) -> bytes:
    """`result` as bytes, in which each of the `known` objects is only its place in that list."""
    file = io.BytesIO()
    _ResultPickler(file, known).dump(result)
    return file.getvalue()


def load_result(data: bytes, known: list[Any]) -> Any:
    """The result, with this side's `known` objects in their places."""
    return _ResultUnpickler(io.BytesIO(data), known).load()
