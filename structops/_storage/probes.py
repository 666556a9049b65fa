"""A few values of each function in a model, which show whether a skeleton has the same one.

A traced program changes with JAX, so it can't be compared. What it computes changes only by
rounding. How the values are chosen is part of the stored format.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from structops._core.arrays import usual_promotion
from structops._core.tracing.closure import Hoisted
from structops._core.tracing.jaxprs import equations_within
from structops._storage import parts
from structops._storage.internals import MatrixFunction, Model
from structops._storage.leaves import is_key
from structops.kernels._base import Covariance, On, factors_of, opened
from structops.operators import Function, Kernel, Operator
from structops.operators._sharding.devices import with_mesh

COUNT = 256  # The values of one part: half for its first member, and half for its last.
_LONGEST, _MOST_ENTRIES = 2**24, 2**30  # The longest vector, and the largest product that loops.
_TRIALS = 6


class Probe(NamedTuple):
    """`fn(*args)` has a row for each value. The arrays in `args` are on the host."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]


def has_function(part: Any, is_nested: bool) -> bool:
    """Whether `part` runs the user's code, which no name or shape describes.

    A kernel that `is_nested` in an operator or in another kernel is measured as part of that.
    """
    if isinstance(part, Operator) and not isinstance(part, Kernel):
        return isinstance(part, Function | MatrixFunction) or not parts.is_built_in(part)
    if isinstance(part, Model):
        return isinstance(part.mean, Hoisted) or part.trend is not None
    if isinstance(part, Kernel) or (isinstance(part, Covariance) and not is_nested):
        return _is_own(part.k if isinstance(part, Kernel) else part)
    return False


def _is_own(k: Any) -> bool:
    is_own = lambda x: isinstance(x, Hoisted) or (callable(x) and not parts.is_built_in(x))
    return any(is_own(x) for _, x in parts.walk(k))


def measure(part: Any) -> tuple[np.ndarray, float]:
    """The values of `part`, and the size of one rounding in them."""
    probes = _probes(part)
    results = [_call(*probe) for probe in probes]
    types = [x.dtype for x in jax.tree.leaves([results, probes]) if _is_float(x)]
    return _summary(results), max(float(jnp.finfo(t).eps) for t in [np.float64, *types])


def difference(part: Any, saved: np.ndarray, saved_eps: float) -> tuple[float, float] | None:
    """A saved value and that of `part`, if some differ by more than rounding explains."""
    found, eps = measure(part)
    eps, both = max(eps, saved_eps), np.isfinite(saved) & np.isfinite(found)
    # At the edge of a type's range, a few values may be finite in only one of two widths.
    alone = np.isfinite(saved) != np.isfinite(found)
    if 2 * alone.sum() > np.isfinite(saved).sum():
        return saved[alone][0], found[alone][0]
    saved, found = np.where(both, saved, 0), np.where(both, found, 0)
    allowed = np.full(COUNT, max(eps ** (2 / 3), 1e-6) * np.abs(saved).max() + 1e-30)
    excess = np.abs(found - saved) - allowed
    if excess.max() > 0:
        # A function may magnify rounding. Moving its arguments by as much shows how far.
        rng, probes, spread = np.random.RandomState(0), _probes(part), np.zeros(COUNT)
        move = lambda x: x * (1 + eps * rng.randint(-2, 3, x.shape)).astype(x.dtype)
        for _ in range(_TRIALS):
            moved = jax.tree.map(lambda x: move(x) if _is_float(x) else x, probes)
            with contextlib.suppress(RuntimeError):
                spread = np.fmax(spread, np.abs(_summary([_call(*p) for p in moved]) - found))
        excess -= 4 * spread
    worst = excess.argmax()
    return (saved[worst], found[worst]) if excess[worst] > 0 else None


def _probes(part: Any) -> list[Probe]:
    on_host = lambda x: np.asarray(x) if isinstance(x, jax.Array) and not is_key(x) else x
    part = jax.tree.map(on_host, with_mesh(part, None))
    if isinstance(part, Covariance) and any(isinstance(k, On) for k in factors_of(part)):
        inner = (opened(k)[0] for k in factors_of(part))
        return [next(_on_any_points(k)) for k in inner if _is_own(k)]
    if isinstance(part, Covariance):
        return [next(_on_any_points(part))]
    batch = part.batch if isinstance(part, Model) else part._mapped_shape
    ends = dict.fromkeys([(0,) * len(batch), tuple(size - 1 for size in batch)])
    members = [
        jax.tree.map(lambda x, i=i: x[i] if i and eqx.is_array(x) else x, part) for i in ends
    ]
    return list(map(_of_member, members))


def _of_member(part: Any) -> Probe:
    if isinstance(part, Model):
        x = jax.tree.map(lambda a: a[_places(len(a))], part.kernel.x)
        return Probe(_at_points, (part.mean, x)) if part.trend is None else Probe(_means, (part, x))
    if isinstance(part, Kernel):
        return Probe(_at_points, (part.k, *_pairs(part.x, part._y)))
    m, n = part.matrix_shape
    if m * n > _LONGEST and part._has_cheap_entries:
        return Probe(_entries, (part, *_pairs(np.arange(m), np.arange(n))))
    if max(m, n) <= _LONGEST:
        v = np.random.RandomState(0).normal(size=n).astype(part.dtype)
        if m * n <= _MOST_ENTRIES or not _loops(lambda: part @ v):
            return Probe(_product, (part, v))
    raise ValueError(f"A product with {m:,} × {n:,} entries is too costly for a check.")


def _on_any_points(k: Covariance) -> Iterator[Probe]:
    """A kernel alone has no points. These have the first size that it accepts."""
    sizes = [size for leaf in jax.tree.leaves(k) for size in getattr(leaf, "shape", ())]
    for shape in [(3,), *((size,) for size in sizes), (), (1,), (2,), *((d,) for d in range(4, 9))]:
        x = (np.random.RandomState(0).normal(size=(*shape, 32)) * np.geomspace(0.1, 10, 32)).T
        args = k, *_pairs(x.astype(np.float32), x.astype(np.float32))
        try:
            eqx.filter_eval_shape(_call_traced, _at_points, args)
        except Exception:  # It is the user's function that refuses this shape.
            continue
        yield Probe(_at_points, args)


def _places(n: int, step: int = 0) -> np.ndarray:
    """The first rows, which ragged points are sure to use, and others from end to end."""
    return (np.append(np.arange(8), np.linspace(0, n - 1, 24, dtype=int)) + step) % max(n, 1)


def _pairs(x: Any, y: Any) -> tuple[Any, Any]:
    """Equal, adjacent and distant pairs; and nearer ones, in case the points hardly covary."""

    def others(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        own, (same, beside) = a[_places(len(a))], (b[_places(len(b), step)] for step in (0, 1))
        near = b[_places(len(b), 2)]
        if _is_float(a) and _is_float(b):
            shares = np.geomspace(1e-4, 0.5, len(own)).reshape(-1, *[1] * (a.ndim - 1))
            with np.errstate(all="ignore"):
                near = (own + shares * (beside.astype(float) - own)).astype(b.dtype)
        return np.concatenate([same, beside, same[::-1], near])

    return jax.tree.map(lambda a: a[np.tile(_places(len(a)), 4)], x), jax.tree.map(others, x, y)


def _loops(fn: Callable[[], Any]) -> bool:
    """Whether `fn` has the loop of a kernel or of a solver, and so may take quadratic time."""
    equations = equations_within(jax.make_jaxpr(fn)().jaxpr)
    return any(equation.primitive.name in ("tiled", "while") for equation in equations)


def _at_points(fn: Any, *points: Any) -> Any:
    return jax.vmap(lambda *points: fn(*points))(*points)


def _means(model: Model, x: Any) -> Any:
    points = model.points._replace(values=x, rows=None)
    return jnp.column_stack([model.mean_at(points), model.features_at(points)])


def _entries(op: Operator, rows: Any, columns: Any) -> Any:
    return op._entries(rows, columns)


def _product(op: Operator, v: Any) -> Any:
    return op @ v


def _call_traced(fn: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    with usual_promotion(), jax.default_matmul_precision("highest"):
        return fn(*args)


def _call(fn: Callable[..., Any], args: tuple[Any, ...]) -> np.ndarray:
    return np.asarray(_compiled(fn, args))


_compiled = eqx.filter_jit(_call_traced)


def _summary(results: list[np.ndarray]) -> np.ndarray:
    """`COUNT` numbers. Of a long result they are some entries, and sums that take in them all."""
    found, half = [], COUNT // 2
    for result in results:
        rows = result.astype(float).reshape(len(result), math.prod(result.shape[1:]))
        with np.errstate(all="ignore"):
            values = rows @ np.linspace(1, 2, rows.shape[1])
        if len(values) > half:
            signed = np.nan_to_num(values, posinf=0, neginf=0)
            signed *= np.random.RandomState(1).choice([-1, 1], len(values)) / len(values) ** 0.5
            sums = [run.sum() for run in np.array_split(signed, 8)]
            values = np.append(values[np.linspace(0, len(values) - 1, half - 8, dtype=int)], sums)
        found.append(np.resize(values, half))
    return np.resize(found, COUNT)


def _is_float(leaf: Any) -> bool:
    is_array = isinstance(leaf, np.ndarray | np.generic)
    return is_array and leaf.size > 0 and jnp.issubdtype(leaf.dtype, jnp.floating)
