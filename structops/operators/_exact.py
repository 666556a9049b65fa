"""Products that take no shortcut, for residuals and for weights that cancel."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from structops.kernels._base import factors_of, is_formula, opened
from structops.kernels._choice import one_of, read_by
from structops.kernels._engine.distance import FEW_FEATURES
from structops.kernels._engine.products import Switched
from structops.operators._base import Operator, from_fields
from structops.operators._matrices.kernel import Kernel
from structops.operators._ragged.blocks import RaggedBlocks
from structops.operators._ragged.function import SegmentFunction
from structops.operators._recognition.series import split_linear
from structops.operators._structure import Structure, is_operator


def exact(tree: Any, when: Bool[ArrayLike, ""] = True) -> Any:
    """`tree`, whose kernels take no shortcut to their distances `when` that is true."""

    def switch(op: Any) -> Any:
        if not isinstance(op, Structure) or isinstance(op, RaggedBlocks | SegmentFunction):
            return op
        if not isinstance(op, Kernel):
            names = [f.name for f in dataclasses.fields(op) if not f.metadata.get("static")]
            parts = {name: exact(getattr(op, name), when) for name in names}
        elif isinstance(op.k, Switched) or _features(op) <= FEW_FEATURES // 2:
            return op
        else:
            parts = {"k": Switched(op.k, jnp.broadcast_to(when, op._mapped_shape))}
        return from_fields(type(op), vars(op) | parts)

    return jax.tree.map(switch, tree, is_leaf=is_operator)


def _features(op: Kernel) -> int:
    """The most features in a formula's distances. A periodic kernel has twice as many."""
    point = one_of(op.x, len(op._mapped_shape) + 1)
    parts = map(opened, filter(is_formula, factors_of(op.k)))  # A function takes no shortcut.
    return max((len(read_by(at, point)) for k, at in parts if hasattr(k, "lengthscale")), default=0)


def exact_product(op: Operator, x: Float[Array, "n k"]) -> Float[Array, "m k"]:
    """A kernel times `x`, in linear time if it can. Large weights cancel, so entries are exact."""
    rest, thin = split_linear(op) or (op, None)
    product = 0 if rest is None else exact(rest)._matmul(x)
    if thin is None:
        return product  # type: ignore[return-value]
    outer = thin.outer(x.dtype)
    return product + outer.u @ (outer.each_scale[:, None] * (outer.right.T @ x))
