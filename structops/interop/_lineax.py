"""To and from lineax's operators."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from structops._core.arrays import is_traced, promoted
from structops.kernels._base import Formula
from structops.operators import Dense, Diagonal, Function, Identity, Triangular
from structops.operators._base import Operator, Symmetry, at_least
from structops.operators._composites.scaled import Scaled, is_diagonal
from structops.operators._composites.sum import Sum


class Wrapped(lx.AbstractLinearOperator):
    """An operator, for lineax."""

    _op: Operator
    _is_psd: bool = eqx.field(static=True)

    def __init__(self, op: Operator) -> None:
        self._op, self._is_psd = op, op.is_psd and not _is_doubtful(op)

    def mv(self, vector: Float[Array, " n"]) -> Float[Array, " m"]:
        return self._op @ vector

    def as_matrix(self) -> Float[Array, "m n"]:
        return self._op.to_dense()

    def transpose(self) -> "Wrapped":
        return self if self._op.is_symmetric else Wrapped(self._op.mT)

    def in_structure(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self._op.matrix_shape[1:], self._op.dtype)

    def out_structure(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self._op.matrix_shape[:1], self._op.dtype)


def _is_doubtful(op: Operator) -> bool:
    """Whether a known negative number undoes the presumption that `op` is PSD.

    Our solvers check that presumption, but lineax takes a tag on trust. Inside `so.psd`, where a
    negative number may be meant, one product decides.
    """
    if _presumes_wrongly(op):
        return True
    if is_traced(op) or not _holds_negative(op):
        return False
    with jax.ensure_compile_time_eval():
        v = jax.random.normal(jax.random.key(0), op.shape[:1], op.dtype)
        return bool(jnp.sum(v * (op @ v)) < 0)


def _presumes_wrongly(part: Any) -> bool:
    """Whether something that is PSD is scaled or shifted by a negative number, and called PSD."""
    if isinstance(part, Operator) and not part.is_psd:
        return False
    if isinstance(part, Scaled):
        found = part.op.is_psd and _is_negative(part.scale)
    elif isinstance(part, Sum):
        *others, last = part.terms
        found = is_diagonal(last) and all(op.is_psd for op in others) and _holds_negative(last)
    else:
        found = isinstance(part, Diagonal | Formula) and _holds_negative(part)
    return found or any(map(_presumes_wrongly, _inner(part)))


def _holds_negative(part: Any) -> bool:
    fields = {Scaled: ["scale"], Diagonal: ["d"], Formula: ["variance", "offset"]}
    own = (name for kind, names in fields.items() if isinstance(part, kind) for name in names)
    found = any(_is_negative(getattr(part, name, 0)) for name in own)
    return found or any(map(_holds_negative, _inner(part)))


def _is_negative(value: Any) -> bool:
    return not is_traced(value) and bool(np.any(np.asarray(value) < 0))


def _inner(part: Any) -> list[Any]:
    is_inner = lambda a: a is not part and isinstance(a, Operator | Formula)
    return list(filter(is_inner, jax.tree.leaves(part, is_leaf=is_inner)))


def _is_triangular(op: Operator, lower: bool) -> bool:
    return is_diagonal(op) or (isinstance(op, Triangular) and op.lower == lower)


def _materialise(a: Wrapped) -> Any:
    if lx.is_diagonal(a) and not lx.is_positive_semidefinite(a):
        return lx.DiagonalLinearOperator(lx.diagonal(a))
    tags = {
        lx.symmetric_tag: lx.is_symmetric,
        lx.positive_semidefinite_tag: lx.is_positive_semidefinite,
        lx.diagonal_tag: lx.is_diagonal,
        lx.lower_triangular_tag: lx.is_lower_triangular,
        lx.upper_triangular_tag: lx.is_upper_triangular,
    }
    return lx.MatrixLinearOperator(a.as_matrix(), [tag for tag, has in tags.items() if has(a)])


def _three_diagonals(a: Wrapped) -> tuple[Array, Array, Array]:
    return a._op.diagonal(), a._op[1:].diagonal(), a._op[:, 1:].diagonal()


# What lineax asks of an operator is a set of single-dispatch functions.
for _question, _answer in {
    lx.linearise: lambda a: a,
    lx.conj: lambda a: a,
    lx.materialise: _materialise,
    lx.diagonal: lambda a: a._op.diagonal(),
    lx.tridiagonal: _three_diagonals,
    lx.is_symmetric: lambda a: a._op.is_symmetric,
    lx.is_positive_semidefinite: lambda a: a._is_psd,
    lx.is_negative_semidefinite: lambda a: False,
    lx.is_diagonal: lambda a: is_diagonal(a._op),
    lx.is_tridiagonal: lambda a: is_diagonal(a._op),
    lx.is_lower_triangular: lambda a: _is_triangular(a._op, True),
    lx.is_upper_triangular: lambda a: _is_triangular(a._op, False),
    lx.has_unit_diagonal: lambda a: isinstance(a._op, Identity),
}.items():
    _question.register(Wrapped, _answer)


def convert(a: Any) -> Operator:
    if not isinstance(a, lx.AbstractLinearOperator):
        raise TypeError(f"a must be a lineax.AbstractLinearOperator, but got {type(a).__name__}.")
    dtype = promoted(*jax.tree.leaves((a.in_structure(), a.out_structure())))
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"a must be real, but got dtype {dtype}.")
    level = Symmetry.PSD if lx.is_positive_semidefinite(a) else Symmetry(lx.is_symmetric(a))
    return at_least(_structure(a, dtype), level)


def _structure(a: Any, dtype: Any) -> Operator:
    """The cheapest description of `a`."""
    shape, bare = (a.out_size(), a.in_size()), a
    while isinstance(bare, lx.TaggedLinearOperator):
        bare = bare.operator
    if isinstance(bare, Wrapped):
        return bare._op
    square = shape[0] == shape[1]
    if square and isinstance(bare, lx.IdentityLinearOperator):
        return Identity(shape[0], dtype)
    if _holds_rectangular_identity(bare) and (parts := _by_parts(bare)) is not None:
        return parts
    if square and lx.is_diagonal(a):
        return Diagonal(lx.diagonal(a).astype(dtype))
    if isinstance(bare, lx.MatrixLinearOperator | lx.PyTreeLinearOperator):
        lower = lx.is_lower_triangular(a)
        triangular = square and (lower or lx.is_upper_triangular(a))
        return Triangular(a.as_matrix(), lower) if triangular else Dense(a.as_matrix())

    linear = lx.linearise(a)
    zeros = jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), a.in_structure())
    flat, unravel = ravel_pytree(zeros)
    matvec = lambda v: ravel_pytree(linear.mv(unravel(v.astype(flat.dtype))))[0]
    return Function(matvec, shape, dtype)


def _holds_rectangular_identity(a: Any) -> bool:
    """lineax takes each factor of a diagonal product to be square, even in its own `mv`."""
    is_identity = lambda x: isinstance(x, lx.IdentityLinearOperator)
    leaves = jax.tree.leaves(a, is_leaf=is_identity)
    return a.in_size() == a.out_size() and any(
        is_identity(x) and x.in_size() != x.out_size() for x in leaves
    )


def _by_parts(a: Any) -> Operator | None:
    """The same arithmetic on the converted operands of `a`, if it has any."""
    if isinstance(a, lx.ComposedLinearOperator):
        return convert(a.operator1) @ convert(a.operator2)
    if isinstance(a, lx.AddLinearOperator):
        return convert(a.operator1) + convert(a.operator2)
    if isinstance(a, lx.MulLinearOperator):
        return convert(a.operator) * a.scalar
    if isinstance(a, lx.DivLinearOperator):
        return convert(a.operator) / a.scalar
    return -convert(a.operator) if isinstance(a, lx.NegLinearOperator) else None
