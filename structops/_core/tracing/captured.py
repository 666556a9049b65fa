"""The Python objects that a function can reach, and copies of it in which some are replaced."""

import functools
import pkgutil
import types
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

_MAX_OBJECTS = 20_000
_MAX_ITEMS = 1_000  # A longer container is data, not a set of parameters.
_MAX_DEPTH = 40
_LIBRARIES = ("jax", "numpy", "scipy", "equinox", "structops", "pandas")
_OPAQUE = (type, types.ModuleType, str, bytes, int, float, np.generic, type(None))
_JITTED = type(jax.jit(abs))


class Absent:
    """The place of an array, of which only the type is kept."""

    def __init__(self, array: Any) -> None:
        aval = jax.typeof(array)
        self.type = jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


class _Named:
    """Pickles as the object that has this name."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self.name,)


def picklable(fn: Any) -> Any:
    """`fn`, or its name if it is a module's jitted function, which `pickle` would refuse."""
    if type(fn) is not _JITTED or getattr(fn, "__module__", "__main__") == "__main__":
        return fn
    name = f"{fn.__module__}:{getattr(fn, '__qualname__', '')}"
    try:
        return _Named(name) if pkgutil.resolve_name(name) is fn else fn
    except (ImportError, AttributeError, ValueError):
        return fn


_ARRAYS = (np.ndarray, jax.Array, Absent)


def with_captured(root: Any, replace: Callable[[Any], Any], kinds: Any = _ARRAYS) -> Any:
    """`root` with `replace(value)` for each value of these `kinds` that it holds or closes over.

    Nothing is changed in place. Only what leads to a replaced value is copied, so the result is
    `root` itself if there is none.
    """
    seen: dict[int, tuple[Any, Any]] = {}

    def visit(value: Any, depth: int) -> Any:
        if isinstance(value, _OPAQUE) or depth > _MAX_DEPTH or len(seen) > _MAX_OBJECTS:
            return value
        if id(value) not in seen:
            seen[id(value)] = value, value
            if isinstance(value, kinds):
                seen[id(value)] = value, replace(value)
            elif (opened := _opened(value)) and len(opened[0]) <= _MAX_ITEMS:
                parts = [visit(part, depth + 1) for part in opened[0]]
                if any(new is not old for new, old in zip(parts, opened[0], strict=True)):
                    seen[id(value)] = value, opened[1](parts)
        return seen[id(value)][1]

    return visit(root, 0)


def _opened(value: Any) -> tuple[Any, Callable[[list[Any]], Any]] | None:
    """The parts of `value`, and a function that makes its like from other parts."""
    kind = type(value)
    if kind in (tuple, list):
        return value, kind
    if isinstance(value, tuple) and hasattr(kind, "_make"):
        return value, kind._make
    if kind is dict:
        return value.values(), lambda parts: dict(zip(value, parts, strict=True))
    if kind is types.FunctionType:
        return _opened_function(value)
    if kind is types.MethodType:
        return [value.__func__, value.__self__], lambda parts: kind(*parts)
    if kind is _JITTED:
        return [value.__wrapped__], lambda parts: functools.partial(_call_jitted, parts[0])
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords], lambda p: kind(p[0], *p[1], **p[2])
    is_data = isinstance(value, _ARRAYS) or kind.__module__.partition(".")[0] == "pandas"
    if is_data or not hasattr(value, "__dict__"):
        return None
    fields = dict(vars(value))

    def build(parts: list[Any]) -> Any:
        try:
            copy = kind() if kind is types.SimpleNamespace else object.__new__(kind)
        except TypeError:  # An extension type, which cannot be copied by its fields.
            return value
        vars(copy).update(zip(fields, parts, strict=True))
        return copy

    return list(fields.values()), build


def _call_jitted(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return jax.jit(fn)(*args, **kwargs)
    except (TypeError, IndexError):  # It had static arguments, which JAX does not tell.
        return fn(*args, **kwargs)


def _opened_function(fn: Any) -> tuple[Any, Callable[[list[Any]], Any]] | None:
    try:
        cells = [cell.cell_contents for cell in fn.__closure__ or ()]
    except ValueError:  # A variable that has no value yet.
        return None
    is_library = fn.__globals__.get("__name__", "").partition(".")[0] in _LIBRARIES
    names = [] if is_library else sorted(_names(fn.__code__) & fn.__globals__.keys())

    def build(parts: list[Any]) -> Any:
        cells, used, defaults, keywords = parts
        scope = fn.__globals__ | dict(zip(names, used, strict=True)) if names else fn.__globals__
        closure = tuple(map(types.CellType, cells))
        copy = types.FunctionType(fn.__code__, scope, fn.__name__, defaults, closure)
        copy.__kwdefaults__ = keywords
        return copy

    used = [fn.__globals__[name] for name in names]
    return [cells, used, fn.__defaults__, fn.__kwdefaults__], build


def _names(code: types.CodeType) -> set[str]:
    inner = (const for const in code.co_consts if isinstance(const, types.CodeType))
    return set(code.co_names).union(*map(_names, inner))
