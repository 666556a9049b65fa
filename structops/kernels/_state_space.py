"""A kernel on times, from the matrices of a user's own state-space model."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from structops._core.arrays import full_precision, promoted
from structops._core.flax import unboxed
from structops._core.tracing.closure import Hoisted, hoist
from structops.kernels._base import hyperparameter
from structops.kernels._markov.protocol import Kind, Markov, eliminated

_HALVINGS = 40  # A transition is tested at the points' span, and at so many halves of that.


class StateSpace(Markov):
    """The kernel `observe @ transition(abs(x - y)) @ stationary @ observe`, for one feature.

    It gets the Kalman filter, alone and in sums and products. See Hartikainen and Särkkä (2010).

    Args:
        transition: A function of a gap in time. It returns the `(d, d)` matrix that moves the
            state's mean over that gap, such as `expm(gap * drift)`, so `transition(a + b)` is
            `transition(a) @ transition(b)`. Gradients reach its arrays and those it closes over.
        stationary: The `(d, d)` covariance of the state, which may be singular.
        observe: The `(d,)` weights that make the function's value of the state.

    Example:
        >>> import jax.numpy as jnp
        >>> from structops.kernels import StateSpace
        >>> rates = jnp.array([1.0, 0.1])  # A quick and a slow decay.
        >>> decay = lambda gap: jnp.diag(jnp.exp(-rates * gap))
        >>> print(f"{StateSpace(decay, jnp.eye(2), jnp.ones(2))(0.0, 1.0):.4f}")
        1.2727
    """

    transition: Callable[[Array], ArrayLike]
    stationary: Float[Array, "d d"]
    observe: Float[Array, " d"]

    def __init__(
        self, transition: Callable[[Array], ArrayLike], stationary: ArrayLike, observe: ArrayLike
    ) -> None:
        if not callable(transition):
            raise TypeError(f"transition must be a function of a gap, but got {transition!r}.")
        bare = jax.tree_util.all_leaves([transition])  # As a leaf, `jax.jit` would refuse it.
        self.transition = jax.tree_util.Partial(transition) if bare else transition
        self.stationary = hyperparameter("stationary", stationary)
        self.observe = hyperparameter("observe", observe)

    def _check_shapes(self, features: int | None) -> None:
        self._check_one_feature(features)
        matrix, vector = (jnp.shape(unboxed(a)) for a in (self.stationary, self.observe))
        if len(vector) != 1 or matrix != vector * 2 or not vector[0]:
            raise ValueError(
                "StateSpace's stationary and observe must have shapes (d, d) and (d,), but got "
                f"{matrix} and {vector}. For a batch of kernels, build the operator under jax.vmap."
            )

    def _finest(self) -> None:
        return None

    def _dtype(self, x: Any, y: Any) -> np.dtype:
        return promoted(x.dtype, y.dtype, *filter(eqx.is_array, jax.tree.leaves(self)), float)

    def _astype(self, dtype: np.dtype) -> Any:
        arrays = unboxed((self.stationary, self.observe))
        return StateSpace(self.transition, *(jnp.asarray(a, dtype) for a in arrays))

    def _prepared(self, x: Any, y: Any) -> "StateSpace":
        """Its function is traced, so that the arrays it closes over become leaves."""
        self._check_points(x, y)
        k = StateSpace(self.transition, *unboxed((self.stationary, self.observe)))
        dtype = promoted(k._dtype(x, y), jnp.float32)
        if isinstance(k.transition, Hoisted):
            return k
        traced = hoist(k.transition, jax.ShapeDtypeStruct((), dtype))
        if (wider := promoted(dtype, *traced.arrays)) != dtype:
            traced = hoist(k.transition, jax.ShapeDtypeStruct((), wider))
        k = StateSpace(traced, k.stationary, k.observe)
        jax.eval_shape(k._matrix, jax.ShapeDtypeStruct((), wider))
        return k

    @full_precision
    def _matrix(self, gap: Float[Array, ""]) -> Float[Array, "d d"]:
        matrix = jnp.asarray(self.transition(gap))
        if matrix.shape != self.stationary.shape or jnp.iscomplexobj(matrix):
            raise ValueError(
                f"transition must return a real matrix of shape {self.stationary.shape}, as "
                f"stationary is, but returned {matrix.dtype} of shape {matrix.shape}."
            )
        return matrix.astype(gap.dtype)

    def _faults(self, points: Array, used: Any) -> Iterator[tuple[Any, str]]:
        yield (
            _breaks_law(jax.lax.stop_gradient(self), points, used),
            "transition(a + b) must be transition(a) @ transition(b), and transition(0) the "
            "identity, but they differ. Such a kernel has no state: write it as a function of two "
            "points.",
        )

    def _drift(self) -> Float[Array, "d d"]:
        """The slope of `transition` at 0, where it is finite."""
        zero = jnp.zeros((), self.observe.dtype)
        slope = jax.jvp(self._matrix, (zero,), (zero + 1,))[1]
        return jnp.where(jnp.isfinite(slope), slope, 0)

    @full_precision
    def _of_differences(self, differences: Array) -> Array:
        weights = jnp.outer(self.observe, self.stationary @ self.observe)
        value = lambda gap: jnp.sum(weights * self._matrix(gap))
        # Where points coincide, a kink's slope counts as 0, and a second derivative is right.
        kink = jnp.sum(weights * self._drift()) * jnp.where(differences == 0, differences, 0)
        return jnp.vectorize(value)(jnp.where(differences < 0, -differences, differences)) - kink

    def _pair(self, x: Float[Array, " 1"], y: Float[Array, " 1"]) -> Float[Array, ""]:
        return self._of_differences(x[0] - y[0])

    def _tile(self, x: Float[Array, "1 r"], y: Float[Array, "1 c"], exact: bool) -> Array:
        return self._of_differences(x[0][:, None] - y[0][None])

    @property
    def _kind(self) -> Kind:  # type: ignore[override]
        return Kind.of("StateSpace", [np.eye(1)], order=self.observe.shape[-1])

    def _moves(self, gap: Array) -> list[Array]:
        return self._whitened()[0]._moves(gap)

    def _whitened(self) -> tuple[Any, Float[Array, ""], tuple[Bool[Array, ""], ...]]:
        return _whitened(self)


class _White(NamedTuple):
    """The model of `k` for the state `into @ state`. `back` is the inverse of `into`."""

    k: StateSpace
    into: Float[Array, "d d"]
    back: Float[Array, "d d"]

    @property
    def _kind(self) -> Kind:
        return self.k._kind

    @full_precision
    def _moves(self, gap: Array) -> list[Array]:
        eye = jnp.eye(len(self.into), dtype=gap.dtype)
        change = jnp.vectorize(lambda g: self.k._matrix(g) - eye, signature="()->(d,d)")(gap)
        white = jnp.einsum("ia,...lab,bj->...ijl", self.into, change, self.back)
        return [white if len(eye) > 1 else white[..., 0, 0, :]]

    @full_precision
    def _kink(self) -> Float[Array, ""]:
        return self.into[0] @ self.k._drift() @ self.back[:, 0]


@jax.jit
@full_precision
def _whitened(k: StateSpace) -> tuple[_White, Float[Array, ""], tuple[Bool[Array, ""]]]:
    """A basis whose first entry is observed, and is uncorrelated with the others.

    The kernel reads only `stationary @ observe`, so any such basis gives its value and derivatives.
    That the other entries are whitened too, by constants, keeps the filter stable.
    """
    given, limits = jax.lax.stop_gradient(k.stationary), jnp.finfo(k.observe.dtype)
    sizes, eye = jnp.abs(jnp.diagonal(given)), jnp.eye(len(given), dtype=given.dtype)
    # An entry without variance gets a trace of one, through which its derivatives pass.
    least = jnp.min(sizes, where=sizes > 0, initial=1) * limits.eps**2
    trace = jnp.diag(jnp.where(sizes > 0, 0, jnp.maximum(least, limits.tiny**0.75)))
    lower, pivots, inverse = eliminated((given + given.T) / 2 + trace)
    roots = jnp.sqrt(jnp.maximum(jnp.abs(pivots), limits.eps * (sizes + jnp.diagonal(trace))))
    back, into = lower * roots[None], inverse / roots[:, None]

    # An oblique reflection turns the row `a` and the column `b` into the first of the identity.
    a, b = k.observe @ back, into @ ((k.stationary + trace) @ k.observe)
    variance, size = a @ b, jax.lax.stop_gradient(jnp.abs(a).max())
    seen = variance != 0
    a = jnp.where(seen, a / jnp.where(seen, size, 1), eye[0])
    b = jnp.where(seen, b / jnp.where(seen, size, 1), eye[0])
    a /= jnp.linalg.norm(a)
    b /= a @ b
    sign = jnp.where(b[0] < 0, -1.0, 1.0)
    turn = jnp.outer(b + sign * eye[0], a + sign * eye[0])
    white = _White(
        k, (eye - turn / (1 + sign * b[0])) @ into, back @ (eye - turn / (1 + sign * a[0]))
    )

    # In a stationary model the state gains noise at the rate `-(drift P + P driftᵀ)`.
    flow, scale = k._drift() @ given, jnp.abs(k._drift()) @ jnp.sqrt(sizes)
    rates = scale / jnp.sqrt(sizes + jnp.diagonal(trace))
    slack = jnp.diag(limits.eps**0.5 * rates.max() * (sizes + jnp.diagonal(trace)))
    improper = (pivots < 0).any() | (eliminated(slack - flow - flow.T)[1] < 0).any()
    return white, variance, (improper,)


@jax.jit
@full_precision
def _breaks_law(k: StateSpace, points: Array, used: Any) -> Bool[Array, ""]:
    """Whether two steps differ from one of twice the length, in the kernel's value."""
    if k.observe.ndim > 1:
        return jax.vmap(lambda k: _breaks_law(k, points, used))(k).any()
    dtype = promoted(k._dtype(points, points), jnp.float32)
    k, times = k._astype(dtype), jax.lax.stop_gradient(points[..., 0]).astype(dtype)
    times = jnp.where(used & jnp.isfinite(times), times, jnp.nan)
    span = jnp.nanmax(times, initial=-jnp.inf) - jnp.nanmin(times, initial=jnp.inf)
    shares = np.append(0.5 ** np.arange(_HALVINGS), 0).astype(dtype)
    matrices = jax.vmap(k._matrix)(jnp.where(span > 0, span, 1) * shares)
    row, column = k.observe, k.stationary @ k.observe
    eye, half = jnp.eye(len(row), dtype=dtype)[None], matrices[1:-1]
    errors = jnp.concatenate([matrices[:-2] - half @ half, matrices[-1:] - eye]) @ column @ row
    sizes = jnp.concatenate([jnp.abs(half) @ jnp.abs(half) + eye, eye]) @ abs(column) @ abs(row)
    # Numbers that were rounded to float32 on their way break the law by as much.
    return jnp.any(jnp.abs(errors) > max(float(jnp.finfo(dtype).eps) ** 0.5, 1e-6) * sizes)
