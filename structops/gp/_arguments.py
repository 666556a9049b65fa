"""Checks of what a user gives a process, which bring it to the flat form of `Model`."""

import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from structops._core import errors
from structops._core.arrays import as_float, as_size, broadcast_batches, check_fixed, on_host
from structops._core.meshes import on_any_mesh
from structops._core.tiles import plain_type
from structops._core.tracing.closure import Hoisted, hoist
from structops.gp._model import Model, Points, as_given, over_batches
from structops.kernels._input.admit import Frame, admit, admit_more
from structops.kernels._points import as_points, spread
from structops.linalg import Neighbors
from structops.linalg._protocol import check_direct, check_options
from structops.operators._matrices.kernel import Kernel
from structops.operators._ragged.kernel import holds_ragged, ragged_kernel, split_ragged, widened
from structops.ragged._checks import known, require
from structops.ragged._layout import lookup
from structops.ragged._layout import rows as by_row
from structops.ragged._ragged import Ragged, expect_ragged

Batch = tuple[int, ...]

_MOVED = (
    "This process counts its points from an origin, but holds the leaves of one with another. Save "
    "it with so.save, which keeps the origin, or load it into a skeleton built on the same x."
)


@on_any_mesh
def as_model(
    k: Any, x: Any, noise: Any, mean: Any, mask: Any, graph: Any, solver: Any, trend: Any
) -> Model:
    if trend is not None and not callable(trend):
        raise TypeError(
            "trend must be a function that gives the features of one point, such as "
            f"lambda t: jnp.array([1.0, t]), but got {type(trend).__name__}."
        )
    check_options(None, solver, "a Gaussian process")
    if holds_ragged(x):
        check_direct(solver)
    values = split_ragged(x, "x")[1] if holds_ragged(x) else x
    # A function for the mean reads the points themselves, and so they keep their origin.
    k, values, _, frame = admit(
        k, values, origin="fixed" if callable(mean) else "kept", used=mask, slots=[x]
    )
    kernel = Kernel._of(k, values)
    rows = ragged_kernel(lambda _: kernel, x, None)._one.rows if holds_ragged(x) else None
    check_fixed(kernel.matrix_shape[:1], "x", "a Gaussian process")
    kernel, mean = _with_mean(kernel, mean, trend)
    trend = None if trend is None else _as_trend(trend, kernel, frame)
    batches = {"x": kernel.batch_shape}
    if mask is not None:
        mask = _each(_as_mask(mask), "mask", kernel, rows)
        batches["mask"] = mask.shape[:-1]
    noise = _each(
        noise if isinstance(noise, Ragged) else _real(noise, "noise"), "noise", kernel, rows
    )
    batches["noise"] = noise.shape[:-1]
    if graph is not None:
        batches["graph"] = _check_graph(graph, kernel, rows, mask)
    batch = broadcast_batches(**batches)
    noise = _require(noise, lambda v: ~(v < 0), mask, "noise is a variance, so must be at least 0")

    def batched(tree: Any, own: Batch) -> Any:
        if own == batch:
            return jax.tree.map(jnp.asarray, tree)
        return jax.tree.map(lambda a: jnp.broadcast_to(a, batch + a.shape[len(own) :]), tree)

    parts = {"x": kernel, "noise": noise, "mask": mask}
    kernel, noise, mask = (batched(v, batches.get(name, ())) for name, v in parts.items())
    with jax.ensure_compile_time_eval():  # A sparse factor is planned from a concrete graph.
        graph = batched(graph, batches.get("graph", ()))
    mean, trend = batched((mean, trend), ())
    model = Model(None, kernel, rows, noise, mean, mask, graph, solver, frame, trend)
    model = model.with_frame(frame)
    return model if mask is None else _without_masked_points(model)


def _are_alike(*points: Any) -> bool:
    """Whether all are arrays, or all are dicts with the same fields."""
    return len(set(map(jax.tree.structure, points))) == 1


def _real(value: Any, name: str) -> Array:
    """`as_float`, whose result is traced only if `value` is, so that it can be checked at once."""
    with jax.ensure_compile_time_eval():
        return as_float(value, name)


def _as_mask(mask: Any) -> Any:
    mask = mask if isinstance(mask, Ragged) else on_host(mask, "mask", "an array of booleans")
    if mask.dtype != bool:
        raise TypeError(f"mask must hold booleans, but got dtype {mask.dtype}.")
    return mask


def _require(values: Any, test: Any, mask: Any, expected: str) -> Any:
    """`values`, which raise unless they pass `test` wherever `mask` is true."""
    seen = known(values)
    ok = test(seen)
    if mask is not None:
        rank = max(ok.ndim, mask.ndim)
        ok, mask = (a.reshape((1,) * (rank - a.ndim) + a.shape) for a in (ok, known(mask)))
        ok = ok | ~mask
    return require(values, ok, expected, seen if seen.shape == ok.shape and ok.ndim < 2 else None)


def _point(kernel: Kernel) -> Any:
    rank = len(kernel.batch_shape) + 1
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[rank:], a.dtype), kernel.x)


def _with_mean(kernel: Kernel, mean: Any, trend: Any) -> tuple[Kernel, Any]:
    """The mean as a pytree of arrays. Integer points become floats unless a function needs them."""
    is_function = lambda part: isinstance(part, Hoisted)
    is_formula = not any(map(is_function, jax.tree.leaves(kernel.k, is_leaf=is_function)))
    point = _point(kernel)
    if is_formula and not isinstance(point, dict) and not jnp.issubdtype(point.dtype, jnp.floating):
        real = jax.ShapeDtypeStruct(point.shape, kernel.dtype)
        if all(_accepts(fn, real) for fn in (mean, trend) if callable(fn)):
            kernel, point = _with_points(kernel, kernel.x.astype(real.dtype)), real
    mean = hoist(mean, point) if callable(mean) else as_float(mean, "mean")
    result = mean.result if isinstance(mean, Hoisted) else plain_type(mean)
    allowed = [()] if kernel._block is None else [(), kernel._block[:1]]
    if getattr(result, "shape", None) not in allowed:
        raise ValueError(
            f"mean must be a value of shape {' or '.join(map(str, allowed))}, or a function of one "
            f"point that returns one, but got shape {jax.tree.map(lambda r: r.shape, result)}."
        )
    return kernel, mean


def _as_trend(trend: Any, kernel: Kernel, frame: Frame) -> Hoisted:
    point = _point(kernel)
    if frame.origins:
        one = jax.tree.map(lambda a: a.update(shape=(1, *a.shape)), point)
        one = jax.eval_shape(lambda x: as_given(x, frame, kernel.dtype), one)
        point = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), one)
    found = hoist(trend, point)
    parts = found.result if isinstance(found.result, list | tuple) else [found.result]
    shapes = [getattr(part, "shape", None) or (hasattr(part, "shape"),) for part in parts]
    allowed = [{()}] if kernel._block is None else [{()}, {kernel._block[:1]}]
    if {shape[:-1] for shape in shapes} not in allowed or not all(s[-1] for s in shapes):
        rows = "" if kernel._block is None else f" or ({kernel._block[0]}, p)"
        raise ValueError(
            f"trend must give the features of one point, of shape (p,){rows} with p at least 1, "
            f"but got shape {jax.tree.map(lambda r: r.shape, found.result)}."
        )
    return found


def _accepts(fn: Any, point: Any) -> bool:
    try:
        hoist(fn, point)
    except (TypeError, IndexError):
        return False
    return True


def _with_points(kernel: Kernel, x: Any) -> Kernel:
    return eqx.tree_at(lambda op: op.x, kernel, x)


def _each(value: Any, name: str, kernel: Kernel, rows: Ragged | None) -> Any:
    """`noise` or `mask` with a last axis that runs over the rows. One noise for all stays so."""
    size, p = kernel.shape[-1], (kernel._block or (1,))[0]
    if rows is not None or isinstance(value, Ragged):
        return _each_slot(value, name, rows, kernel._block and p)
    n, shape = size // p, value.shape
    if name == "noise" and not shape:
        return value
    xp = np if isinstance(value, np.ndarray) else jnp
    found = None
    if p > 1 and shape[-2:] == (n, p):
        found = value.reshape(*shape[:-2], size)
    elif shape[-1:] in ((size,), (n,)):
        found = value if shape[-1] == size else xp.repeat(value, p, axis=-1)
    elif name == "noise" and shape == (p,):
        found = jnp.tile(value, n)
    elif name == "noise" and shape[-1] == 1:
        found = jnp.broadcast_to(value, (*shape[:-1], size))
    # A column or a matrix would be a batch of n processes, which is seldom what was meant.
    is_column = n > 1 and shape[-2:] in ((n, 1), (n, n)) and (p == 1 or shape[-1] != p)
    if found is None or (is_column and kernel.batch_shape[-1:] != (n,)):
        forms = f"({n},)" if p == 1 else f"({n},), ({n}, {p}) or ({size},)"
        scalar = "be a scalar or " if name == "noise" else ""
        raise ValueError(
            f"{name} must {scalar}have shape {forms}, one for each point, but got shape {shape}. "
            "For a batch of processes, build them under jax.vmap."
        )
    return found


def _by_output(value: Any, p: int | None) -> bool:
    """Whether `value` is a `Ragged` whose elements have an entry for each of `p` outputs."""
    return isinstance(value, Ragged) and np.shape(value.values)[1:] == (p,)


def _flat(value: Ragged, p: int) -> Ragged:
    """A slot for each output, from elements that have an entry for each, or one for all."""
    values = value.values[:, None] if value.values.ndim == 1 else value.values
    return widened(value, p)._replace(values=jnp.broadcast_to(values, (len(values), p)).ravel())


def _each_slot(value: Any, name: str, rows: Ragged | None, p: int | None) -> Any:
    if rows is None:
        raise TypeError(f"{name} must be an array where x is one, but got {value!r}.")
    by_point = p and isinstance(value, Ragged) and value.values.shape == (rows.capacity // p,)
    if p and (by_point or _by_output(value, p)):
        value = _flat(value, p)
    if isinstance(value, Ragged) and expect_ragged(value, name).values.ndim == 1:
        checked = value._matched(rows, f"{name} and x")
        fill = name == "mask"  # A spare slot is never hidden, and never counted.
        values = checked.values if fill else _real(checked.values, name)
        return jnp.where(checked.slot_mask, values, fill)
    if name == "noise" and not isinstance(value, Ragged):
        if not value.ndim:
            return value
        if value.shape == (rows.num_segments, 1):
            return lookup(value[:, 0], rows.segment_ids)
        if p and value.shape == (p,):
            return jnp.tile(value, rows.capacity // p)
    more = f", a scalar, or have shape ({rows.num_segments}, 1)," if name == "noise" else ""
    got = repr(value) if isinstance(value, Ragged) else f"shape {value.shape}"
    raise ValueError(f"{name} must be {_ragged_of(p)}{more} where x is ragged, but got {got}.")


def _ragged_of(p: int | None) -> str:
    return "a Ragged of scalars" + (f" or of elements of shape ({p},)" if p else "")


def _check_graph(graph: Any, kernel: Kernel, rows: Ragged | None, mask: Any) -> Batch:
    if not isinstance(graph, Neighbors):
        raise TypeError(f"graph must come from so.neighbors, but got {type(graph).__name__}.")
    if mask is not None:
        raise ValueError(
            "mask must be None where there is a graph, whose neighbours are fixed, but got an "
            "array. Leave the masked points out of x before so.neighbors."
        )
    if rows is not None:
        raise ValueError("graph must be None where x is a Ragged, but got a graph.")
    targets, outputs = kernel.shape[-1], (kernel._block or (1,))[0]
    if graph.order.shape[-1] not in (targets, targets // outputs):
        raise ValueError(
            f"graph must have a point for each of the {targets // outputs} targets, but has "
            f"{graph.order.shape[-1]}."
        )
    return graph.order.shape[:-1]


@jax.jit
def _without_masked_points(model: Model) -> Model:
    """A masked point becomes a copy of the last observed one, so sorted times stay sorted."""

    def one(model: Model) -> Model:
        assert model.mask is not None
        seen = model.mask if model.rows is None else model.mask & model.rows.slot_mask
        used: Bool[Array, " n"] = seen.reshape(-1, model.outputs or 1).any(axis=1)
        if not len(used):
            return model
        index = jax.lax.cummax(jnp.where(used, jnp.arange(len(used)), jnp.argmax(used)))

        def safe(x: Array) -> Array:
            neutral = jnp.asarray(jnp.issubdtype(x.dtype, jnp.floating), x.dtype)
            copies = jnp.where(used.any(), jax.lax.stop_gradient(x)[index], neutral)
            return jnp.where(by_row(used, x), x, copies)

        return eqx.tree_at(lambda m: m.kernel.x, model, jax.tree.map(safe, model.kernel.x))

    return over_batches(one, (model, model.batch))


def as_targets(model: Model, y: Any) -> tuple[Float[Array, "*batch n"], bool]:
    """The targets in flat form, and whether they came with an axis for the outputs."""
    size, p = model.kernel.shape[-1], model.outputs
    mask, split = model.mask, False
    if model.rows is not None:
        split = _by_output(y, p)
        y = _flat(y, p) if p and split else y
        if not isinstance(y, Ragged) or expect_ragged(y, "y").values.ndim != 1:
            raise TypeError(f"y must be {_ragged_of(p)} where x is ragged, but got {y!r}.")
        y = y._matched(model.rows, "y and x")
        y = jnp.where(y.slot_mask, _real(y.values, "y"), 0)
    elif isinstance(y, Ragged):
        raise TypeError(f"y must be an array where x is one, but got {y!r}.")
    else:
        y = _real(y, "y")
        split = p is not None and y.shape[-2:] == (size // p, p)
        y = y.reshape(*y.shape[:-2], size) if split else y
        if y.shape[-1:] != (size,):
            other = "" if p is None else f" or (..., {size // p}, {p})"
            raise ValueError(
                f"y must have shape (..., {size}){other}, a target for each point, but got shape "
                f"{y.shape}. Several sets of targets go along the leading axes."
            )
    broadcast_batches(x=model.batch, y=y.shape[:-1])
    finite = lambda values: abs(values) < np.inf
    return _require(y, finite, mask, "y must be finite unless mask= leaves the target out"), split


def as_new(model: Model, new: Any) -> tuple[Points, Batch]:
    """The points at which to predict, in the types of `x`, and their batch shape."""
    rows = None
    if holds_ragged(new) != (model.rows is not None):
        kind = "an array or a dict of arrays" if model.rows is None else "ragged"
        raise TypeError(f"new must be {kind}, as x is, but got {type(new).__name__}.")
    if model.rows is not None:
        rows, new = split_ragged(new, "new")
        rows = widened(rows, model.outputs) if model.outputs else rows
        rows = jax.tree.map(jnp.asarray, rows._replace(values=None))
        if rows.num_segments != model.rows.num_segments:
            raise ValueError(
                f"new must have the {model.rows.num_segments} segments of x, but got "
                f"{rows.num_segments}."
            )
    new, point = as_points(new, "new", model.frame.columns), _point(model.kernel)
    if not _are_alike(new, point):
        describe = lambda x: f"a dict of {sorted(x)}" if isinstance(x, dict) else "an array"
        raise TypeError(f"new must be {describe(point)}, as x is, but got {describe(new)}.")
    leading = set()
    has_axes = any(field.ndim for field in jax.tree.leaves(point))
    may_be_batch = rows is None and (has_axes or model.batch)

    def check(array: Any, like: jax.ShapeDtypeStruct) -> None:
        rank = array.ndim - like.ndim
        most = math.inf if may_be_batch else 1
        if not 1 <= rank <= most or array.shape[rank:] != like.shape:
            expected = str(("m", *like.shape)).replace("'", "")
            raise ValueError(
                f"new must have shape {expected}, since a point of x has shape {like.shape}, but "
                f"got shape {array.shape}."
            )
        if jnp.issubdtype(array.dtype, jnp.floating) > jnp.issubdtype(like.dtype, jnp.floating):
            raise TypeError(
                f"new must hold integers where x does, but got {array.dtype} for {like.dtype}. "
                "To predict between the integers, pass x as floats."
            )
        leading.add(array.shape[:rank])

    jax.tree.map(check, new, point)
    if len({shape[-1] for shape in leading}) > 1:
        raise ValueError(f"The fields of new must have one length, but got {sorted(leading)}.")
    batch = broadcast_batches(**{f"a field of new, {shape}": shape[:-1] for shape in leading})
    broadcast_batches(x=model.batch, new=batch)
    new = admit_more(model.kernel.k, model.kernel.x, point, model.frame, new, "new", rows)
    if model.mark is not None:
        new = errors.spoiled(new, errors.check(abs(model.mark - model.frame.mark()) > 0.5, _MOVED))
    return Points(spread(new, point, batch), rows), batch


def as_shape(shape: Sequence[int] | int) -> Batch:
    sizes = shape if isinstance(shape, Sequence) else (shape,)
    return tuple(as_size(size, "shape") for size in sizes)


def as_keys(key: Any, batch: Batch, optional: bool = False) -> tuple[Any, Batch]:
    """A key for each member, and their batch shape."""
    if key is None and not optional:
        raise TypeError("key must be one key from jax.random.key, but got None.")
    check_options(key, None)
    return (key, ()) if key is None or not batch else (jax.random.split(key, batch), batch)
