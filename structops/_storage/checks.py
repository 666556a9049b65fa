"""What a file records of each kernel and operator, and whether a skeleton agrees with it.

A built-in part is its class, its shape and a few static fields, which are compared exactly. One
that runs the user's code has values too. A record's length depends only on the model's structure,
since Orbax restores into a target of the same shapes.
"""

import base64
import contextlib
import dataclasses
import json
import zlib
from typing import Any

import jax
import numpy as np

from structops._core.arrays import is_traced
from structops._storage import forms, parts, probes
from structops._storage.internals import Inverse, Model, Root
from structops._storage.leaves import is_key
from structops.gp import Posterior
from structops.kernels._base import Covariance
from structops.kernels._markov.model import Model as StateSpace
from structops.operators import Operator, Sparse
from structops.operators._batching.members import Members
from structops.ragged import Ragged

Record = dict[str, Any]

# The static fields that decide a matrix. The others are hints, bounds and settings.
_STATIC = (
    *("_by_output", "axis", "count", "degree", "kinds"),
    *("lower", "offsets", "ranges", "runs", "flipped"),
)
_REMEDY = "Build like as the saved pytree was built."


def record(part: Any, is_nested: bool) -> Record:
    """What to save of `part`, but not of its own parts. It is empty if nothing can differ."""
    found: Record = {}
    if (text := _description(part)) is not None:
        found |= {"is": text, "symmetric": int(_claims_symmetry(part))}
    if isinstance(part, forms.Scaled):
        found["constant"] = f"{part.number.value:+.16e}"  # With the digits that its leaf lacks.
    if probes.has_function(part, is_nested):
        numbers = np.full(probes.COUNT + 2, np.nan)
        # A function that can't run here, or is too costly, must not keep a model from being saved.
        with contextlib.suppress(Exception):
            if not is_traced(part):
                values, eps = probes.measure(part)
                numbers = np.append([_checksum(part), eps], values)
        found["values"] = pack(numbers)
    return found


def check(part: Any, saved: Record, name: str) -> None:
    """Raise unless `part`, which holds the saved arrays, is what was saved."""
    other = f"{name} describes another model than the saved one"
    if (text := _description(part)) != saved.get("is"):
        was, now = (x or "no kernel or operator" for x in (saved.get("is"), text))
        raise ValueError(f"{other}: it must be {was}, but is {now}. {_REMEDY}")
    if text is None or is_traced(part):
        return
    if not saved["symmetric"] and _claims_symmetry(part) and _is_asymmetric(part):
        raise ValueError(f"{other}: it is declared symmetric, and the saved one is not. {_REMEDY}")
    if "values" not in saved:
        return
    numbers = unpack(saved["values"])
    if numbers[0] != _checksum(part):  # There are no values, or the user has edited the arrays.
        return
    try:
        found = probes.difference(part, numbers[2:], numbers[1])
    except Exception as error:
        raise ValueError(f"{other}: its function fails on the saved arrays. {_REMEDY}") from error
    if found is not None:
        raise ValueError(
            f"{other}: on the saved arrays its function gives {found[1]:.7g} where that gave "
            f"{found[0]:.7g}. Python numbers and code are not saved. {_REMEDY}"
        )


def check_bounds(part: Any, name: str) -> None:
    """Static bounds come from the skeleton, and must hold for the arrays of any file."""
    largest = lambda x: -1 if x is None or is_traced(x) else int(np.max(np.asarray(x), initial=0))
    if isinstance(part, Ragged) and part.max_length is not None:
        if (longest := largest(part.lengths)) > part.max_length:
            raise ValueError(
                f"{name} must have a max_length of at least {longest}, the longest segment in "
                f"file, but has {part.max_length}. Build it with the max_length of what was saved."
            )
    elif isinstance(part, Sparse) and np.size(part.rows):
        needed = largest(part.rows) + 1, largest(part.columns) + 1
        if needed[0] > part._shape[0] or needed[1] > part._shape[1]:
            raise ValueError(
                f"{name} must have a shape of at least {needed}, which the saved positions reach, "
                f"but has {part._shape}. {_REMEDY}"
            )


def pack(numbers: np.ndarray) -> str:
    return base64.b64encode(numbers.astype("<f8").tobytes()).decode()


def unpack(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<f8")


def _description(part: Any) -> str | None:
    if not isinstance(part, Operator | Covariance | Members | Model | Posterior | StateSpace):
        return None
    words = ["a class of your own"]  # Which may be renamed.
    if parts.is_built_in(part):
        kind = next((kind for kind in (Inverse, Root) if isinstance(part, kind)), type(part))
        static = {field.name for field in dataclasses.fields(part) if field.metadata.get("static")}
        words = [kind.__name__, *(_shown(part, name) for name in _STATIC if name in static)]
    with contextlib.suppress(Exception):  # A ragged kernel has no shape, nor has half a partition.
        words.append(f"of shape {tuple(map(int, part.shape))}")  # type: ignore[union-attr]
    return " ".join(words)


def _shown(part: Any, field: str) -> str:
    plain = lambda x: x.item() if isinstance(x, np.generic) else getattr(x, "__name__", repr(x))
    text = json.dumps(getattr(part, field), default=plain)
    short = text if len(text) < 80 else f"{text[:60]}... (checksum {zlib.crc32(text.encode())})"
    return f"with {field}={short}"


def _claims_symmetry(part: Any) -> bool:
    with contextlib.suppress(Exception):  # As for a shape.
        return bool(part.is_symmetric) and part.shape[-1] > 0
    return False


def _is_asymmetric(op: Operator) -> bool:
    x = np.random.RandomState(0).normal(size=(op.shape[-1], 2)).astype(op.dtype)
    product = np.asarray(op @ x, float)
    forms = x.T.astype(float) @ product
    gap = np.abs(forms[..., 0, 1] - forms[..., 1, 0])
    return bool(np.any(gap > 1e-2 * np.linalg.norm(product, axis=(-2, -1))))


def _checksum(part: Any) -> int:
    """Of the given arrays, in a form that is the same with 64-bit types on and off."""
    total = 0
    for leaf in parts.given_leaves(forms.with_scales(part)).values():
        array = np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)
        with np.errstate(all="ignore"):
            total = zlib.crc32(array.real.astype("<f4").tobytes(), total)
    return total
