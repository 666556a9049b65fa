"""How values show themselves. A module's fields decide its text, so a new one needs no code."""

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from structops._core.tracing.closure import Hoisted

_INLINE = 8  # An array with more entries is shown in a line by its type alone.
_WIDTH = 88


def is_known(value: Any) -> bool:
    """Whether `value` is an array whose numbers can be read now."""
    if isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer):
        return not value.is_deleted() and value.is_fully_addressable
    return isinstance(value, np.ndarray | np.generic)


def numbers(array: Any) -> str:
    """The entries of a known array, to four significant digits."""
    array, digits = np.asarray(array), {"float_kind": lambda x: f"{x + 0.0:.4g}"}
    if jnp.issubdtype(array.dtype, jnp.floating):
        array = array.astype(float)
        if array.ndim > 1:  # So that columns line up.
            width = max(map(len, map(digits["float_kind"], array.flat)), default=0)
            digits = {"float_kind": lambda x: f"{x + 0.0:{width}.4g}"}
    return np.array2string(array, _WIDTH, separator=", ", formatter=digits)  # type: ignore[arg-type]


def inline(value: Any) -> str:
    """Any value in one line: a small array by its numbers, and a module as a call."""
    if hasattr(value, "_inline"):
        return value._inline()
    if eqx.is_array(value) or isinstance(value, jax.ShapeDtypeStruct):
        is_number = jnp.issubdtype(value.dtype, jnp.number) or value.dtype == bool
        if is_number and is_known(value) and value.size <= _INLINE:
            return " ".join(numbers(value).split()).replace("[ ", "[")
        return f"{value.dtype}{list(value.shape)}"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {inline(item)}" for key, item in value.items()) + "}"
    if isinstance(value, jax.tree_util.Partial):
        return inline(value.func)
    if isinstance(value, Hoisted):
        return repr(value.program)
    if isinstance(value, eqx.Module):
        return call(value)
    if type(value) in (list, tuple):
        return f"[{', '.join(map(inline, value))}]"
    return getattr(value, "__name__", None) or repr(value)


def by_type(tree: Any) -> Any:
    """`tree`, whose arrays will show their types and not their numbers."""
    hide = lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype) if eqx.is_array(a) else a
    return jax.tree.map(hide, tree)


def fields(module: Any, hidden: Iterable[str] = ()) -> dict[str, Any]:
    """The public fields of a module that hold something."""
    names = [f.name for f in dataclasses.fields(module) if f.repr and not f.name.startswith("_")]
    values = {name: getattr(module, name, None) for name in names if name not in hidden}
    return {name: value for name, value in values.items() if value is not None}


def call(module: Any) -> str:
    """A module as the call that would make it."""
    arguments = ", ".join(f"{name}={inline(value)}" for name, value in fields(module).items())
    return f"{type(module).__name__}({arguments})"


def summary(owner: Any, parts: Mapping[str, Any]) -> str:
    """The name of `owner`'s class, and a line for each of its `parts`."""
    lines = (f"  {name}={inline(part)}," for name, part in parts.items())
    return "\n".join([f"{type(owner).__name__}(", *lines, ")"])


def segments(batch: Any) -> str:
    """A line for each segment of a ragged batch, if they are small enough to read."""
    if not all(map(is_known, jax.tree.leaves(batch))) or len(batch) > 12:
        return ""
    if np.asarray(batch.lengths).sum() * math.prod(batch.values.shape[1:]) > 120:
        return ""
    with contextlib.suppress(Exception), jax.core.eval_context():  # Its layout may be spoiled.
        return "".join("\n" + numbers(segment) for segment in batch.to_list())
    return ""
