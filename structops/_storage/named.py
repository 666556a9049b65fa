"""A pytree as a flat dict of plain arrays: what `so.save` writes, and any checkpoint library can.

Each given leaf is named by its path. Beside those are the keys of factors, the format's version,
and the header: JSON, with the type of each array and a record of each part that can be checked.
"""

import functools
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from structops._core.arrays import is_traced
from structops._storage import checks, forms, frames, parts
from structops._storage.internals import Model
from structops._storage.leaves import describe, fits, is_key, is_stored, stored_type
from structops._storage.parts import Path
from structops._storage.remake import Notes
from structops._storage.restore import restore
from structops.kernels._base import Covariance
from structops.operators import Operator

TreeT = TypeVar("TreeT")

VERSION = 4
_VERSION, _HEADER = "__version__", "__header__"
_REMEDY = "Build like as the saved pytree was built"


def to_arrays(tree: Any) -> dict[str, jax.Array | np.ndarray]:
    """The arrays of any pytree in a flat dict, for Orbax, `flax.serialization` or `np.savez`.

    It holds what `so.save` would write, and so no factor. Each array is named by its path. A PRNG
    key is stored as its data, a Python number as an array, and an array of no size, which Orbax
    refuses, as its shape. JAX arrays stay on their devices. If `tree` has kernels or operators,
    `__version__` and `__header__` hold what `from_arrays` needs to check its skeleton.

    Example:
        >>> import structops as so
        >>> arrays = so.interop.to_arrays({"step": 3, "k": so.kernels.RBF(0.5)})
        >>> print(arrays["step"], arrays["k.lengthscale"])
        3 0.5
    """
    for path, name in _leaf_names(parts.given_leaves(tree)).items():
        if name != (plain := _name(path) or "value"):
            raise ValueError(f"tree must have distinct paths, but two are {plain!r}.")
    return encode(tree, always_header=False)


def from_arrays(like: TreeT, arrays: Mapping[str, Any]) -> TreeT:
    """The pytree `like`, with the values in `arrays`, which `to_arrays` made.

    It works as `so.load` does: each leaf gets the type and the sharding of `like`'s, and factors
    are computed again. A `ValueError` names an array that is missing, left over, or of another
    shape or type, and a part of `like` that describes another model.

    Args:
        like: A pytree that was built as the saved one was, from any values. It may be abstract,
            from `jax.eval_shape` or `eqx.filter_eval_shape`.
        arrays: A dict of JAX or NumPy arrays, or what `np.load` returns for an `.npz` file.

    Example:
        >>> import jax.numpy as jnp, structops as so
        >>> arrays = so.interop.to_arrays(so.Diagonal([2.0, 4.0]))
        >>> print(so.interop.from_arrays(so.Diagonal(jnp.zeros(2)), arrays).diagonal())
        [2. 4.]
    """
    if not isinstance(arrays, Mapping):
        raise TypeError(f"arrays must be a dict from to_arrays, but got {type(arrays).__name__}.")
    return decode(like, arrays, "arrays")


def encode(tree: Any, always_header: bool = True) -> dict[str, Any]:
    tree = forms.with_scales(tree)
    leaves, arrays, types = parts.given_leaves(tree), {}, {}
    for path, name in _leaf_names(leaves).items():
        arrays[name] = _as_array(leaves[path], name)
        types[name] = str(
            leaves[path].dtype if is_key(leaves[path]) else stored_type(leaves[path])[1]
        )
    nodes = _nodes(tree)
    records: dict[str, checks.Record] = {}
    outer = {path for path, part in nodes.items() if isinstance(part, Operator | Covariance)}
    for path, name in _names(nodes).items():
        part = nodes[path]
        record = checks.record(part, any(path[:i] in outer for i in range(len(path))))
        if isinstance(part, Model):
            record["frame"] = frames.as_text(part.frame)
        if parts.given_fields(part):
            notes = Notes.of(part)
            record["blank"] = int(notes.is_blank)
            record |= {} if notes.weights is None else {"weights": checks.pack(notes.weights)}
            for i, key in enumerate(notes.keys):
                entry = f"{_prefix(name)}_factor.{i}.key"
                arrays[entry], types[entry] = _as_array(key, entry), "uint32"
        records |= {name: record} if record else {}
    if not (records or always_header):
        return arrays
    text = json.dumps({"types": types, "parts": records}, separators=(",", ":"))
    header = np.frombuffer(text.encode() + b" " * (-len(text) % 256), np.uint8).copy()
    return {_VERSION: np.array(VERSION, np.int32), _HEADER: header, **arrays}


def decode(like: Any, arrays: Mapping[str, Any], source: str) -> Any:
    """`source` is the argument that `arrays` came from. Those of version 2 have no header."""
    header, like = _header(arrays, source), forms.with_scales(like)
    is_found = lambda tree: set(_leaf_names(parts.given_leaves(tree)).values()) <= set(arrays)
    if not is_found(like) and is_found(older := forms.with_both_halves(like)):
        like = older
    for shares in (True, False):
        like = forms.with_earlier_functions(like, shares, functools.partial(_holds, arrays))
    if header:
        places = _names(_nodes(like))
        text = lambda path: header["parts"].get(places[path], {}).get("frame", "()")
        like = frames.with_frames(like, lambda path, own: frames.from_text(text(path), own, path))
    elif _VERSION not in arrays:
        like = frames.with_frames(like, frames.without_origins)
    leaves, nodes = parts.given_leaves(like), _nodes(like)
    wanted, names = _leaf_names(leaves), _names(nodes)
    records = {path: header["parts"].get(name, {}) for path, name in names.items() if header}

    others = sorted(set(arrays) - {_VERSION, _HEADER, *wanted.values()}, key=_in_order)
    notes = {}
    for path, owner in nodes.items():
        if fields := parts.given_fields(owner):
            prefix = _prefix(names[path])
            is_inside = lambda name, p=prefix: name.startswith(p)
            field = lambda name, p=prefix: name.removeprefix(p).partition(".")[0]
            own = [name for name in others if is_inside(name) and field(name) not in fields]
            others = [name for name in others if name not in own]
            notes[path] = _notes([arrays[name] for name in own], owner, records.get(path))
    missing = [name for name in wanted.values() if name not in arrays]
    if missing or others:
        raise ValueError(
            f"{source} must have the leaves of like, but lacks {_some(missing)} and has "
            f"{_some(others)} besides. {_REMEDY}."
        )
    types = header["types"] if header else {}
    found = {
        path: _fitted(arrays[name], types.get(name), leaves[path], f"{source}[{name!r}]")
        for path, name in wanted.items()
    }
    return restore(like, found, notes, records if header else None)


def _holds(arrays: Mapping[str, Any], path: Path, function: Any) -> bool:
    """Whether the arrays under `path` have the shapes of those of `function`."""
    prefix = f"{_prefix(_name(path))}arrays."
    names = sorted((name for name in arrays if str(name).startswith(prefix)), key=_in_order)
    wanted = [(a.ndim,) if _is_empty(a) else a.shape for a in jax.tree.leaves(function)]
    return [np.shape(arrays[name]) for name in names] == wanted


# Names.


def _name(path: Path) -> str:
    name = jax.tree_util.keystr(path, simple=True, separator=".")
    return name if name.isprintable() else ascii(name)


def _names(paths: Iterable[Path], root: str = "", taken: Iterable[str] = ()) -> dict[Path, str]:
    """Two paths can read alike, as `{"a.b": 1, "a": {"b": 2}}` has. The later name gains a mark."""
    names, used = {}, set(taken)
    for path in paths:
        name = _name(path) or root
        while name in used:
            name += "'"
        names[path] = name
        used.add(name)
    return names


def _leaf_names(paths: Iterable[Path]) -> dict[Path, str]:
    return _names(paths, "value", (_VERSION, _HEADER))


def _nodes(tree: Any) -> dict[Path, Any]:
    return {path: part for path, part in parts.walk(tree) if not is_stored(part)}


def _prefix(name: str) -> str:
    return f"{name}." if name else ""


def _in_order(name: str) -> str:
    """A library may sort the names, and so put the tenth key before the second."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), str(name))


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 4} more" if len(names) > 4 else ""
    return ", ".join(map(repr, names[:4])) + more if names else "none"


# Arrays.


def _is_empty(leaf: Any) -> bool:
    return 0 in getattr(leaf, "shape", ())


def _as_array(leaf: Any, name: str) -> Any:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        raise TypeError(f"tree must hold arrays, but {name} is abstract: {leaf}.")
    if _is_empty(leaf):
        return np.array(leaf.shape, np.int32)
    if isinstance(leaf, jax.Array):
        return jax.random.key_data(leaf) if is_key(leaf) else leaf
    if np.ma.is_masked(leaf) or np.asarray(leaf).dtype.hasobject:
        raise TypeError(
            f"tree must hold plain arrays, but {name} has Python objects or a mask. Convert it to "
            "numbers, or save it separately."
        )
    return np.asarray(leaf)


def _header(arrays: Mapping[str, Any], source: str) -> dict[str, Any] | None:
    """Under `jit` it can't be read, and nothing is checked."""
    if not (_VERSION in arrays or _HEADER in arrays):
        return None
    version, text = arrays.get(_VERSION), arrays.get(_HEADER)
    if is_traced([version, text]):
        return None
    try:
        if (version := int(np.asarray(version).item())) <= VERSION:
            header = json.loads(np.asarray(text).astype(np.uint8).tobytes())
            return {key: dict(header[key]) for key in ("types", "parts")}
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{source} is damaged: its {_VERSION} and {_HEADER} are not as they were saved."
        ) from error
    raise ValueError(
        f"{source} has format version {version}, from a newer release, but this one reads up to "
        f"version {VERSION}. Upgrade structops."
    )


def _notes(arrays: list[Any], owner: Any, record: checks.Record | None) -> Notes:
    if record is None:
        return Notes.among(arrays, owner)
    weights = checks.unpack(record["weights"]) if "weights" in record else None
    return Notes(arrays, bool(record.get("blank")), weights)


def _fitted(array: Any, saved_type: str | None, leaf: Any, name: str) -> Any:
    """`array`, if it is still of the type that was saved, and fits `leaf`."""
    if _is_empty(leaf):
        if not is_traced(array) and not np.array_equal(array, leaf.shape):
            raise ValueError(
                f"{name} must be the shape of an empty leaf, {list(leaf.shape)}, but is "
                f"{np.array2string(np.asarray(array), threshold=8)}. {_REMEDY}."
            )
        return np.zeros(*stored_type(leaf))
    if not (isinstance(array, jax.Array) and isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)):
        array = np.asarray(array)
    if saved_type is not None and saved_type.startswith("key"):
        if is_key(leaf) and saved_type != str(leaf.dtype):
            raise ValueError(f"{name} must be a {leaf.dtype}, but is a {saved_type}. {_REMEDY}.")
    elif saved_type is not None and saved_type != str(array.dtype):
        array = _as_saved(array, saved_type, name)
    if not fits(array, leaf):
        raise ValueError(
            f"{name} must be {describe(leaf)}, but is {describe(array)}. {_REMEDY}, with the same "
            "shapes and types."
        )
    return array


def _as_saved(array: Any, saved_type: str, name: str) -> Any:
    """NumPy keeps bfloat16 and its like as bytes. Any other change of type must lose nothing."""
    dtype = jnp.dtype(saved_type)
    if array.dtype.type is np.void:
        return array.view(dtype)
    if array.dtype.kind == dtype.kind and np.can_cast(dtype, array.dtype):
        return array
    is_narrowed = array.dtype == jax.dtypes.canonicalize_dtype(dtype)  # As by `jit`.
    if is_narrowed and (is_traced(array) or not np.isinf(array).any()):
        return array
    raise ValueError(
        f"{name} was saved as {dtype}, but is {describe(array)}, which may have lost its values. "
        "Restore the arrays without a target, so that nothing casts them."
    )
