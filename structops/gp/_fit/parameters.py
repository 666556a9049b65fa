"""A kernel's hyperparameters as one vector, of which every value gives a valid kernel."""

from collections.abc import Collection, Iterator
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from structops._core.flax import unboxed
from structops.gp._fit.ascent import Vector
from structops.kernels import StateSpace
from structops.kernels._base import Combination, Formula, Product, factors_of, opened

Kind = Literal["size", "weight", "real", "matrix"]

_SAMPLE = 24  # A user's kernel is tried on so many points.
_SHRINK = 0.02  # Correlations start this much nearer to 0, since a singular root has no slope.


class Slot(NamedTuple):
    """Where one leaf is in the vector, and how its value follows from those entries `u`.

    A size is `exp(u)`, and a weight is that with the sign that was given. A real is `sinh(u)` times
    the size that was given, so it passes through 0 and still grows by factors. A matrix has the
    logarithms of its diagonal, and then a triangular root of its correlations.
    """

    leaf: int
    kind: Kind
    shape: tuple[int, ...]
    start: int
    stop: int

    @property
    def entries(self) -> slice:
        return slice(self.start, self.stop)

    @property
    def logarithms(self) -> slice:
        return slice(self.start, self.start + self.shape[0] if self.kind == "matrix" else self.stop)

    @property
    def power(self) -> float:
        """If the leaf scales a kernel, it goes as this power of the variance."""
        return 0.5 if self.kind == "weight" else 1.0

    def value(self, u: Any, given: Any, xp: Any) -> Any:
        u = u[self.entries]
        if self.kind in ("size", "weight"):
            return (1 if self.kind == "size" else xp.sign(given)) * xp.exp(u.reshape(self.shape))
        if self.kind == "real":
            return _unit(given, xp) * xp.sinh(u.reshape(self.shape))
        p = self.shape[0]
        root = xp.tril(u[p:][np.arange(p).cumsum()[:, None] + np.tril(np.arange(p))])
        root = root * xp.sqrt(xp.exp(u[:p]) / (root**2).sum(axis=1))[:, None]
        return root @ root.T


def _unit(given: Any, xp: Any) -> Any:
    size = xp.sqrt(xp.mean(given**2))
    return xp.where(size > 0, size, 1.0)


def _encoded(kind: Kind, given: np.ndarray) -> Vector:
    if kind in ("size", "weight"):
        return np.log(np.where(given == 0, 1, abs(given))).ravel()
    if kind == "real":
        return np.arcsinh(given / _unit(given, np)).ravel()
    sds = np.sqrt(np.where(np.diag(given) > 0, np.diag(given), 1))
    correlations = (1 - _SHRINK) * given / np.outer(sds, sds)
    np.fill_diagonal(correlations, 1)
    root = np.linalg.cholesky(correlations)
    return np.concatenate([2 * np.log(sds), root[np.tril_indices(len(root))]])


class Space(eqx.Module):
    """The kernel that was given, in float64, and the slots of the leaves that are fitted."""

    given: Any
    slots: tuple[Slot, ...] = eqx.field(static=True)

    @staticmethod
    def of(k: Any, points: Any, fixed: Collection[str]) -> "Space":
        """Leaves are fitted if they are floats, no part of their path is `fixed`, and count."""
        k = jax.tree.map(lambda x: np.asarray(x, float) if _is_float(x) else x, k)
        leaves, kinds = jax.tree.leaves(k), _kinds(k, points)
        dotted = lambda path: jax.tree_util.keystr(path, simple=True, separator=".")
        paths = [dotted(path) for path, _ in jax.tree.leaves_with_path(k)]
        for name in fixed:
            if not (held := [i for i, path in enumerate(paths) if f".{name}." in f".{path}."]):
                raise ValueError(f"fixed must name parts of k, among {paths}, but got {name!r}.")
            kinds = {i: kind for i, kind in kinds.items() if i not in held}
        for i in list(_spare_scales(numbered(k), kinds)):
            del kinds[i]
        slots, start = [], 0
        for i, kind in sorted(kinds.items()):
            stop = start + len(_encoded(kind, leaves[i]))
            slots.append(Slot(i, kind, leaves[i].shape, start, stop))
            start = stop
        return Space(k, tuple(slots))

    @property
    def start(self) -> Vector:
        leaves = jax.tree.leaves(self.given)
        return np.concatenate([[], *(_encoded(s.kind, leaves[s.leaf]) for s in self.slots)])

    def kernel(self, u: Any, xp: Any = jnp) -> Any:
        leaves, tree = jax.tree.flatten(self.given)
        for slot in self.slots:
            leaves[slot.leaf] = xp.asarray(slot.value(u, leaves[slot.leaf], xp))
        return jax.tree.unflatten(tree, leaves)


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, float) or (eqx.is_inexact_array(leaf) and not jnp.iscomplexobj(leaf))


def numbered(k: Any) -> Any:
    """`k`, with its place among the leaves for each leaf."""
    leaves, tree = jax.tree.flatten(k)
    return jax.tree.unflatten(tree, range(len(leaves)))


def scale_of(factor: Any) -> Any:
    """The leaf that a numbered factor is proportional to, or for a `StateSpace`, to its square."""
    k = opened(factor)[0]
    names = ("variance", "matrix", "observe") if isinstance(k, Formula) else ()
    return next((unboxed(getattr(k, name)) for name in names if hasattr(k, name)), None)


def scales(k: Any, fitted: Collection[int]) -> list[int]:
    """Fitted leaves that together scale a numbered kernel; or none, if there are no such."""
    if not isinstance(k, Combination):
        return [i for i in [scale_of(k)] if i in fitted]
    left, right = scales(k.left, fitted), scales(k.right, fitted)
    if not isinstance(k, Product):
        return left + right if left and right else []
    return right if not left or (right and _is_plain(k.left) > _is_plain(k.right)) else left


def _is_plain(k: Any) -> bool:
    """Whether `k` has nothing but one number for its scale."""
    if isinstance(k, Product):
        return _is_plain(k.left) and _is_plain(k.right)
    return isinstance(opened(k)[0], Formula) and hasattr(opened(k)[0], "variance")


def _spare_scales(k: Any, fitted: Collection[int]) -> Iterator[int]:
    """The variances in products that another factor's scale makes redundant."""
    if isinstance(k, Product) and (used := scales(k, fitted)):
        plain = (factor for factor in _multiplied(k) if _is_plain(factor))
        yield from (i for i in map(scale_of, plain) if i in fitted and i not in used)
    if isinstance(k, Combination):
        for part in _multiplied(k) if isinstance(k, Product) else (k.left, k.right):
            yield from _spare_scales(part, fitted)


def _multiplied(k: Any) -> list[Any]:
    return _multiplied(k.left) + _multiplied(k.right) if isinstance(k, Product) else [k]


def _kinds(k: Any, points: Any) -> dict[int, Kind]:
    """Built-in hyperparameters are known. A user's are judged by what their signs do."""
    leaves = jax.tree.leaves(k)
    kinds: dict[int, Any] = {i: None for i, x in enumerate(leaves) if _is_float(x) and x.size}
    is_formula = lambda part: isinstance(part, Formula)
    for part in filter(is_formula, jax.tree.leaves(numbered(k), is_leaf=is_formula)):
        if isinstance(part, StateSpace):  # Its stationary covariance must suit its transition.
            kinds.pop(unboxed(part.stationary))
            kinds[unboxed(part.observe)] = "weight"
        elif type(part).__module__.startswith("structops."):
            kinds |= {i: "matrix" if leaves[i].ndim == 2 else "size" for i in jax.tree.leaves(part)}
    for i, kind in kinds.items():
        if kind == "matrix" and not is_covariance(leaves[i]):
            raise ValueError(f"k's matrix must be positive semidefinite, but got {leaves[i]}.")
    for factor, own in zip(factors_of(k), factors_of(numbered(k)), strict=True):
        for place, i in enumerate(jax.tree.leaves(own)):
            if kinds.get(i, "") is None:
                kinds[i] = _judged(factor, place, points)
    return kinds


def _judged(k: Any, place: int, points: Any) -> Kind:
    """A positive leaf is a size if its negative gives the same kernel, or an invalid one."""
    leaves, tree = jax.tree.flatten(k)
    leaf = leaves[place]
    if leaf.ndim == 2 and len(leaf) == leaf.shape[1] > 1 and leaf.any() and is_covariance(leaf):
        return "matrix"
    if leaf.ndim > 1 or not np.all(leaf > 0):
        return "real"

    def times(factor: float) -> np.ndarray:
        changed = leaf * np.where(np.arange(leaf.size) == 0, factor, 1).reshape(leaf.shape)
        own = [*leaves[:place], changed, *leaves[place + 1 :]]
        return gram(jax.tree.unflatten(tree, own), points)

    # At the value that was given, the points may be too far apart for the leaf to matter.
    found = [times(factor) for factor in (1, 1e3, 1e-3)]
    negated = [times(-factor) for factor in (1, 1e3, 1e-3)]
    is_even = np.array_equal(found, negated) and np.ptp(found, axis=0).any()
    return "size" if is_even or not is_covariance(negated[0]) else "real"


def gram(k: Any, points: Any) -> Float[np.ndarray, "m m"]:
    """The kernel's matrix on a few of the points: some in a row, and others from end to end."""
    n = len(jax.tree.leaves(points)[0])
    rows = np.append(np.arange(_SAMPLE // 2) % n, np.linspace(0, n - 1, _SAMPLE // 2, dtype=int))
    return np.asarray(_gram(k, jax.tree.map(lambda x: x[rows], points)))


@eqx.filter_jit
def _gram(k: Any, points: Any) -> Any:
    found = jax.vmap(lambda a: jax.vmap(lambda b: jnp.atleast_2d(k(a, b)))(points))(points)
    return found.transpose(0, 2, 1, 3).reshape(_SAMPLE * found.shape[2], -1)


def is_covariance(matrix: np.ndarray) -> bool:
    """Whether a matrix is symmetric and positive semidefinite, to about float32's rounding."""
    if not np.isfinite(matrix).all():
        return False
    sds = np.sqrt(abs(np.diag(matrix)))
    with np.errstate(all="ignore"):
        unit = matrix / np.outer(*[np.where(sds > 0, sds, 1)] * 2)
    is_symmetric = np.isfinite(unit).all() and np.allclose(unit, unit.T, atol=1e-4)
    return bool(is_symmetric and np.linalg.eigvalsh(unit)[0] > -1e-4)
