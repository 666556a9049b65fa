"""Operators as a file holds them, where that is not how they are in memory.

A constant of a formula is static, but every version saves it as the array `scale`. And before
version 4, a product such as `A.T @ A` held both of its halves, and so did a function that closed
over one.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from structops._core.arrays import is_traced
from structops._core.tracing.captured import with_captured
from structops._core.tracing.closure import Hoisted
from structops._storage import parts
from structops._storage.parts import Path
from structops.operators import LowRank, Operator, _simplify
from structops.operators._base import Symmetry, from_fields, symmetry, with_symmetry
from structops.operators._composites import product, scaled
from structops.operators._composites.gram import Gram, as_weight

_SCALE = jax.tree_util.GetAttrKey("scale")


class Scaled(scaled.Scaled):
    """A multiple whose constant is a leaf for now. A file knows it by this name."""

    number: scaled.Number = eqx.field(static=True)


class Product(product.Product):
    """A `Gram` with both of its halves. A file knows it by this name."""

    keeps_right: bool = eqx.field(static=True)
    weight_symmetry: Symmetry | None = eqx.field(static=True)  # If its first factor has a scale.


def with_scales(tree: Any, shared: dict[int, Any] | None = None) -> Any:
    """`tree`, with a leaf for each constant. With `shared`, terms scaled at once hold one array."""
    if not any(isinstance(part, scaled.Multiple) for _, part in parts.walk(tree)):
        return tree

    def change(path: Path, part: Any) -> Any:
        if not isinstance(part, scaled.Multiple):
            return part
        scale = part.scale if hasattr(part._marker, "shape") else None  # Or it was filtered out.
        if shared is not None and not part._mapped_shape:
            scale = shared.setdefault(id(part.number), scale)
        return from_fields(Scaled, vars(part) | {"scale": scale})

    return parts.rebuilt(tree, change)


def constants(like: Any, arrays: Mapping[Path, Any], records: Any) -> dict[Path, scaled.Number]:
    """The scales of `like` that are constants again, and their saved values.

    Those are the ones that were saved as constants. Versions 1 to 3 trained every scale, so if one
    has moved, all stay leaves, and a model and its optimiser's state keep one structure.
    """
    marked: dict[Path, scaled.Number] = {}
    others: dict[Path, scaled.Number] = {}
    has_moved = False
    for path, part in parts.walk(like):
        if not isinstance(part, Scaled) or is_traced(saved := arrays.get((*path, _SCALE))):
            continue
        text = (records or {}).get(path, {}).get("constant")
        number = scaled.Number(float(text), part.number.strong) if text else part.number
        if saved is not None and not _is_rounding_of(saved, number.value, part.scale.dtype):
            has_moved = True
        else:
            (marked if text else others)[path] = number
    return marked if has_moved else marked | others


def _is_rounding_of(saved: Any, value: float, dtype: np.dtype) -> bool:
    saved = np.asarray(saved.view(dtype) if saved.dtype.type is np.void else saved)
    return np.allclose(saved.astype(float), value, 8 * float(jnp.finfo(saved.dtype).eps), 0)


def with_both_halves(tree: Any) -> Any:
    """`tree` as it was before version 4."""

    def change(path: Path, part: Any) -> Any:
        if not (isinstance(part, Gram) and part.is_inferred):
            return part
        if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(part)):
            return eqx.filter_eval_shape(_each(_written), part)
        return _each(_written)(part)

    return parts.rebuilt(tree, change)


def with_earlier_functions(
    tree: Any, shares: bool, fits: Callable[[Path, Hoisted], bool] | None = None
) -> Any:
    """`tree`, whose functions hold their operators' arrays as they did before version 4.

    Such a function is traced again, and stays so after loading. The terms of `-(a + b)` held one
    array, if it `shares`, or else one each, as after `jit`. `fits` says whether a file has a form.
    """

    def change(path: Path, part: Any) -> Any:
        if not isinstance(part, Hoisted) or (fits and fits(path, part)):
            return part
        older = _earlier_function(part, shares)
        return part if fits and not fits(path, older) else older

    return parts.rebuilt(tree, change)


def _earlier_function(function: Hoisted, shares: bool) -> Hoisted:
    program, shared = function.program, {} if shares else None  # type: ignore[var-annotated]
    if not (_holds_newer(function) and program.follows_source()):
        return function

    def earlier(part: Any) -> Any:
        # Such a product was not known to be symmetric, which changes how its arrays are read.
        plain = lambda _, x: with_symmetry(x, Symmetry.NONE) if isinstance(x, Product) else x
        part = parts.rebuilt(with_both_halves(with_scales(part, shared)), plain)
        return with_earlier_functions(part, shares)

    older = program.source.hoisted(lambda fn: with_captured(fn, earlier, Operator | Hoisted))  # type: ignore[union-attr]
    # The skeleton may be a batch, abstract, or filtered to its floats.
    pairs = zip(function.arrays, program.jaxpr.invars, strict=False)
    held = [(a, variable.aval) for a, variable in pairs if a is not None]
    batch = next((a.shape[: a.ndim - aval.ndim] for a, aval in held), ())

    def alike(array: Any) -> Any:
        if len(held) < len(function.arrays) and not eqx.is_inexact_array(array):
            return None
        if any(isinstance(a, jax.ShapeDtypeStruct) for a, _ in held):
            return jax.ShapeDtypeStruct(batch + array.shape, array.dtype, weak_type=array.weak_type)
        return jnp.broadcast_to(array, batch + array.shape)

    return jax.tree.map(alike, older)


def _holds_newer(part: Any) -> bool:
    """Whether a constant or a `Gram` is in `part`, or in reach of a function in it."""
    found: list[Any] = []
    for _, inner in parts.walk(part):
        if isinstance(inner, scaled.Multiple | Gram):
            return True
        if isinstance(inner, Hoisted) and (source := inner.program.source):
            with_captured(source.fn, found.append, Operator | Hoisted)
    return any(map(_holds_newer, found))


def _each(fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda op: jax.vmap(_each(fn))(op) if op._mapped_shape else fn(op)


def _written(op: Gram) -> Operator:
    if isinstance(op.op, LowRank) and op.middle is None:  # It was multiplied out, and stays so.
        return with_symmetry(functools.reduce(_simplify.matmul, op.factors), symmetry(op))
    fields = {"_marker": op._marker, "_symmetry": op._symmetry, "_mesh": op._mesh}
    fields |= {"weight_symmetry": None if op.weight is None else symmetry(op.weight)}
    return from_fields(Product, fields | {"factors": op.factors, "keeps_right": op.flipped})


def in_memory(part: Any, number: scaled.Number | None, name: str) -> Any:
    """The inverse of `with_scales` and `with_both_halves`, for one loaded part."""
    if not isinstance(part, Scaled | Product):
        return part
    fields = {key: getattr(part, key) for key in ("_marker", "_symmetry", "_mesh")}
    if isinstance(part, Scaled):
        if number is None:
            return from_fields(scaled.Scaled, fields | {"op": part.op, "scale": part.scale})
        return from_fields(scaled.Multiple, fields | {"op": part.op, "number": number})
    links, half, weight = part.factors, len(part.factors) // 2, None
    if part.weight_symmetry is not None:
        weight = as_weight(with_symmetry(links[0], part.weight_symmetry), part.matrix_shape[0])
        links = (links[0].op, *links[1:])  # type: ignore[attr-defined]
    left, middle, right = links[:half], links[half:-half], links[-half:]
    if not is_traced(part) and not all(map(_are_mirrored, left, reversed(right))):
        raise ValueError(
            f"{name} describes another model than the saved one: it is a matrix times its own "
            "transpose, but the saved halves differ, as they may after training. Build like as a "
            "product of two separate operators."
        )
    kept = right if part.keeps_right else left
    plain = fields | {"_symmetry": Symmetry.NONE, "_mesh": None, "factors": kept}
    fields |= {"op": from_fields(product.Product, plain) if half > 1 else kept[0]}
    fields |= {"middle": middle[0] if middle else None, "weight": weight}
    return from_fields(Gram, fields | {"flipped": part.keeps_right, "is_inferred": True})


def _are_mirrored(left: Operator, right: Operator) -> bool:
    arrays = lambda op: list(parts.given_leaves(scaled.with_leaves(op)).values())
    pairs = zip(arrays(left.mT), arrays(right.mT.mT), strict=True)  # Unused entries become alike.
    wide = [(np.asarray(a, float), np.asarray(b, float)) for a, b in pairs]
    close = lambda a, b: np.allclose(a, b, 0, 1e-5 * np.nanmax(abs(a), initial=0), equal_nan=True)
    return all(a.shape == b.shape and close(a, b) for a, b in wide)
