"""The derivatives of a symmetric eigendecomposition, where eigenvalues may be repeated.

Eigenvalues that agree to rounding count as one, whose vectors do not turn among themselves. That is
right for a function of the eigenvalues alone that treats equal ones alike, and for one of whole
eigenspaces. But a function of both, such as `V f(Λ) Vᵀ`, would lack a term, which no pair of
tangents can hold. So it gets NaN. Only a primitive's transpose can see that both are used.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Bool, Float, Int

from structops._core.arrays import full_precision, own_settings
from structops._core.derivatives import reciprocal
from structops.linalg._numerics.norms import rounding_level


class Ties(NamedTuple):
    """What is known of the use of repeated eigenvalues."""

    whole: bool = False  # All eigenpairs were asked for, and not just a subspace.
    psd: bool = False  # The matrix stays PSD, so its changes barely couple its least eigenvalues.
    roundings: int = 1  # How many times a stored matrix's rounding this one has, from being formed.


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def dense_eigh(ties: Ties, a: Array, values: Array, vectors: Array) -> tuple[Array, Array]:
    """The eigenvalues and eigenvectors of `a`, with their derivatives."""
    return values, vectors


@dense_eigh.defjvp
def _dense_eigh_jvp(ties: Ties, primals: Any, tangents: Any) -> Any:
    (values, vectors), d_a = dense_eigh(ties, *primals), tangents[0]
    noise = ties.roundings * dense_noise(values)
    with own_settings():
        d_values, turn = first_order(values, vectors.T @ ((d_a + d_a.T) / 2) @ vectors, noise, ties)
        return (values, vectors), (d_values, vectors @ turn)


@jax.custom_jvp
def dense_svd(a: Array, u: Array, values: Array, v: Array) -> tuple[Array, Array, Array]:
    """The thin decomposition `a = (u * values) @ v.T`, with its derivatives."""
    return u, values, v


@dense_svd.defjvp
@full_precision
def _dense_svd_jvp(primals: Any, tangents: Any) -> Any:
    """The symmetric part of the change turns both sides alike, and the rest turns them apart."""
    (u, values, v), d_a = dense_svd(*primals), tangents[0]
    noise, change = dense_noise(values), u.T @ d_a @ v
    d_values, turn = first_order(values, (change + change.T) / 2, noise, Ties(True))
    apart = (change - change.T) / 2 * reciprocal(values[:, None] + values[None], noise)

    def outward(side: Array, moved: Array, inside: Array) -> Array | int:
        """A longer side also leaves its span, which a vector for a value of zero can't follow."""
        if len(side) == len(values):
            return 0
        rest = moved - side @ inside
        return rest * reciprocal(values, noise) + undefined(rest, values <= noise)

    d_u = u @ (turn + apart) + outward(u, d_a @ v, change)
    d_v = v @ (turn - apart) + outward(v, d_a.T @ u, change.T)
    return (u, values, v), (d_u, d_values, d_v)


def first_order(
    values: Float[Array, " n"], change: Float[Array, "n n"], noise: Array, ties: Ties
) -> tuple[Float[Array, " n"], Float[Array, "n n"]]:
    """How the eigenvalues move and the vectors turn, for a `change` in the vectors' own basis."""
    tied = tied_with(values, jnp.arange(len(values)), noise, ties.psd)
    d_values, within = _within_p.bind(change, tied, whole=ties.whole)
    return d_values, reciprocal(values[None] - values[:, None], noise) * change + within


def dense_noise(values: Float[Array, " n"]) -> Float[Array, ""]:
    """The gap within which a direct method's eigenvalues count as one."""
    return 4 * rounding_level(len(values), values.dtype) * jnp.max(jnp.abs(values))


def tied_with(
    values: Float[Array, " n"], chosen: Int[Array, " k"], noise: Array, psd: bool
) -> Bool[Array, "n k"]:
    """Which other eigenvalues equal each of the `chosen` ones."""
    own, others = values[chosen][None], jnp.arange(len(values))[:, None] != chosen[None]
    tied = (jnp.abs(own - values[:, None]) <= noise) & others
    floor = 4 * jnp.finfo(values.dtype).eps ** 0.5 * jnp.abs(values).max()
    return tied & (jnp.abs(own) > floor) if psd else tied


def splitting(change: Float[Array, "n k"], tied: Bool[Array, "n k"]) -> Float[Array, " k"]:
    """Zero, or in forward mode NaN for each vector that `change` couples to one that is `tied`."""
    return lacking(change, lambda change: tied & _stands_out(change, change, (0, 1))).sum(0)


def lacking(
    change: Array, forward: Callable[[Array], Any], backward: Callable[[Array], Any] | None = None
) -> Array:
    """The term of a derivative that is zero if it exists, and else NaN.

    `forward` marks the entries of a tangent for which it does not, and `backward` of a cotangent.
    """

    def marks(test: Any) -> Callable[..., Array]:
        return lambda _, x: jnp.where(
            False if test is None else test(x), jnp.nan, jnp.zeros_like(x)
        )

    # Only a solve may be other than linear in its code, and have a transpose of its own.
    return jax.lax.custom_linear_solve(lambda x: x, change, marks(forward), marks(backward))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def watched(rule: Callable[..., Array], x: Array, *masks: Array) -> Array:
    """Zeros, whose derivative is `rule(dx, *masks)`."""
    return jnp.zeros_like(jax.eval_shape(rule, x, *masks))


@watched.defjvp
@full_precision
def _watched_jvp(rule: Callable[..., Array], primals: Any, tangents: Any) -> tuple[Array, Array]:
    return watched(rule, *primals), rule(tangents[0], *primals[1:])


def undefined(change: Array, where: Bool[Array, "..."]) -> Array:
    """Zero, or NaN in either mode for the entries `where` there is no derivative, if it is used."""
    used = lambda x: where & (x != 0)
    return lacking(change, used, used)


def _stands_out(part: Array, whole: Array, axes: tuple[int, ...]) -> Array:
    floor = jnp.max(jnp.abs(whole), axes, keepdims=True, initial=0)
    return jnp.abs(part) > jnp.finfo(part.dtype).eps ** 0.5 * floor


def _within(change: Array, tied: Array, *, whole: bool) -> list[Array]:
    """The diagonal, and the turn within eigenspaces: zero, or NaN where `change` splits one."""
    splits = tied & _stands_out(change, change, (-2, -1)) & whole
    within = jnp.where(splits, jnp.nan, 0).astype(change.dtype)
    return [jnp.diagonal(change, axis1=-2, axis2=-1), within]


def _transpose(cotangents: Any, change: Any, tied: Array, *, whole: bool) -> list[Any]:
    values, turn = cotangents
    if type(values) is ad.Zero:
        return [None, None]
    eye = jnp.broadcast_to(jnp.eye(tied.shape[-1], dtype=values.dtype), tied.shape)
    found = values[..., None] * eye
    if type(turn) is ad.Zero:
        return [found, None]
    lacks = _stands_out(values[..., None] - values[..., None, :], found, (-2, -1))
    lacks |= whole & (turn != 0)
    return [found + jnp.where(tied & lacks, jnp.nan, 0).astype(found.dtype), None]


def _jvp(primals: Any, tangents: Any, *, whole: bool) -> Any:
    bind = lambda change: _within_p.bind(change, primals[1], whole=whole)
    return bind(primals[0]), bind(ad.instantiate_zeros(tangents[0]))


def _batch(args: Any, axes: Any, *, whole: bool) -> Any:
    size = next(a.shape[axis] for a, axis in zip(args, axes, strict=True) if axis is not None)
    lead = lambda a, axis: (
        jax.lax.broadcast(a, (size,)) if axis is None else jnp.moveaxis(a, axis, 0)
    )
    leading = map(lead, args, axes)
    return _within_p.bind(*leading, whole=whole), [0, 0]


def _without_last_axis(aval: Any) -> Any:
    return aval.update(shape=aval.shape[:-1], sharding=aval.sharding.update(spec=jax.P()))


_within_p = Primitive("within_eigenspaces")
_within_p.multiple_results = True
_within_p.def_impl(_within)
_within_p.def_abstract_eval(lambda change, tied, whole: [_without_last_axis(change), change])
mlir.register_lowering(_within_p, mlir.lower_fun(_within))
ad.primitive_jvps[_within_p] = _jvp
ad.primitive_transposes[_within_p] = _transpose
batching.primitive_batchers[_within_p] = _batch
