"""Compute the derived fields of a factorisation, an inverse, a root or a posterior again."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from structops._core.arrays import is_traced
from structops._core.unchecked import unchecked
from structops._storage import parts
from structops._storage.internals import Conditional, Inverse, MatrixFunction
from structops._storage.leaves import is_key, is_stored, kept, stored_type, with_type_of
from structops.gp import GaussianProcess, Posterior
from structops.linalg import Factorization, expm, factorize, inv, matrix_function, sqrt
from structops.operators._composites.product import Product
from structops.operators._composites.scaled import unscaled
from structops.operators._ragged.blocks import RaggedBlocks

Way = Callable[[Any], Any]  # From an owner's given fields to an owner that is complete.

_GENERATORS = {2: "threefry2x32", 4: "rbg"}  # By the length of a key's data.


class Notes(NamedTuple):
    """The little that is kept of an owner's derived fields.

    Attributes:
        keys: The data of a factor's random keys.
        is_blank: Whether they were all zeros, as in an optimiser's moments of a model.
        weights: A few of a posterior's weights, where its shapes don't say how its batches align.
    """

    keys: Sequence[Any] = ()
    is_blank: bool = False
    weights: np.ndarray | None = None

    @staticmethod
    def of(owner: Any) -> "Notes":
        arrays = list(filter(eqx.is_array, jax.tree.leaves(parts.derived(owner))))
        weights = _few_weights(owner, arrays)
        return Notes(list(_keys(owner).values()), _are_zeros(arrays), weights)

    @staticmethod
    def among(arrays: Sequence[Any], owner: Any) -> "Notes":
        """The same, from the derived arrays that a file holds for `owner`, of whatever release."""
        keys = [a for a in arrays if a.dtype == np.uint32 and a.shape[-1:] in ((2,), (4,))]
        return Notes(keys, _are_zeros(arrays), _few_weights(owner, arrays))


def remake(owner: Any, notes: Notes) -> Any:
    """`owner`, with derived fields that belong to its given ones.

    How it was first made is not recorded, so this takes the way that gives the skeleton's classes
    and shapes, and keeps the skeleton's static fields. If no way does, it takes the first.
    """
    stale = parts.derived(owner)
    if not jax.tree.leaves(stale):
        return owner
    if notes.is_blank:
        zeros = lambda x: with_type_of(jnp.zeros(*stored_type(x)), x) if _is_array(x) else x
        return parts.with_derived(owner, jax.tree.map(zeros, stale))
    keys = _keys_for(owner, notes.keys)
    ways = list(_ways(owner, keys))
    alike = filter(functools.partial(_gives_layout, owner), ways) if len(ways) > 1 else iter(ways)
    if notes.weights is None or is_traced(owner):
        made = _run(next(alike, ways[0]), owner)
    else:
        miss = lambda p: np.abs(_few_weights(p, [p._weights]) - notes.weights).sum()  # type: ignore[operator]
        made = min((_run(way, owner) for way in list(alike) or ways[:1]), key=miss)
    if not _has_layout(owner, made):
        return made
    paths, structure = jax.tree.flatten_with_path(stale)
    values = []
    for (path, leaf), value in zip(paths, jax.tree.leaves(_derived(made)), strict=True):
        value = keys.get(path, value)
        values.append(with_type_of(value, leaf) if isinstance(value, jax.Array) else value)
    return parts.with_derived(owner, jax.tree.unflatten(structure, values))


def _run(way: Way, owner: Any) -> Any:
    try:
        return jax.block_until_ready(way(owner))
    except RuntimeError:  # A run that diverged can be saved. Its failure shows when it is used.
        return unchecked(way)(owner)


def _ways(owner: Any, keys: dict[parts.Path, Any]) -> Iterator[Way]:
    """The public calls that could have made `owner`, the likeliest first."""
    makes: list[Way]
    if isinstance(owner, Posterior | Conditional):
        rank = len((owner._model if isinstance(owner, Posterior) else owner.model).batch)
        yield from (_mapped(_conditioned, depth) for depth in range(rank + 1))
        return
    if isinstance(owner, MatrixFunction):
        yield _mapped(_function_again, len(owner._mapped_shape))
        return
    if isinstance(owner, Factorization):
        data = next((key.reshape(-1, key.shape[-1])[0] for key in keys.values()), None)
        key = None if data is None else jax.random.wrap_key_data(data, impl=_GENERATORS[len(data)])
        makes = [functools.partial(factorize, key=key, solver=owner._solver, throw=owner._throw)]
    elif isinstance(owner, Inverse):
        makes = [functools.partial(inv, solver=owner.solver, throw=owner.throw)]
        makes.append(lambda op: makes[0](op.mT).mT)
    else:
        solvers = dict.fromkeys([getattr(owner, "solver", None), None])
        throw = getattr(owner, "throw", True)
        makes = [functools.partial(sqrt, solver=solver, throw=throw) for solver in solvers]
    op = _operator(owner)
    for make in makes:
        for tie in _ties(op):
            for depth in dict.fromkeys([0, len(op._mapped_shape)]):
                one = _mapped(lambda op, make=make, tie=tie: make(tie(op)), depth)  # type: ignore[misc]
                yield lambda owner, one=one: one(_operator(owner))  # type: ignore[misc]


def _function_again(owner: Any) -> Any:
    if owner.f is None:
        return expm(owner.op, throw=owner.throw)
    return matrix_function(owner.f.one, owner.op, rtol=owner.rtol, throw=owner.throw)


def _operator(owner: Any) -> Any:
    return owner._op if isinstance(owner, Factorization) else owner.op


def _mapped(fn: Way, depth: int) -> Way:
    for _ in range(depth):
        fn = eqx.filter_vmap(fn)
    return fn


def _ties(op: Any) -> Iterator[Way]:
    """An array held twice shows a symmetric product, or one series. A file has two copies."""
    every = [part for _, part in parts.walk(op)]
    times = [k.x for part in every if isinstance(part, RaggedBlocks) for k in part.kernels]
    held = jax.tree.leaves([times, [part for part in every if isinstance(part, Product)]])
    ids = {id(x) for x in held if isinstance(x, jax.Array) and x.size and not is_key(x)}
    if not is_traced(op):
        first: dict[Any, int] = {}
        value = lambda x: (x.shape, x.dtype, np.asarray(x).tobytes())
        leaves, structure = jax.tree.flatten(op)
        order = [first.setdefault(value(x), i) if id(x) in ids else i for i, x in enumerate(leaves)]
        if len(set(order)) < len(order):
            yield lambda op: jax.tree.unflatten(
                structure, map(jax.tree.leaves(op).__getitem__, order)
            )
    yield lambda op: op


def _conditioned(owner: Any) -> Any:
    """`owner`, with the fields that `condition` gives for its model and its centred targets."""
    is_posterior = isinstance(owner, Posterior)
    model = owner._model if is_posterior else owner.model
    y = owner._centred if is_posterior else jnp.zeros(model.kernel.shape[-1], model.dtype)
    process = object.__new__(GaussianProcess)
    centred = eqx.tree_at(lambda m: m.mean, model, jnp.zeros(model.batch, model.dtype))
    object.__setattr__(process, "_model", centred)
    made = parts.derived(process.condition(model.points.wrap(y)))
    return parts.with_derived(owner, made)


# Whether a way gives what the skeleton has.


def _derived(made: Any) -> list[Any]:
    """Without `throw`, an inverse or a root has a scale, which the file holds already."""
    return parts.derived(made if parts.given_fields(made) else unscaled(made))


def _has_layout(owner: Any, made: Any) -> bool:
    made = made if parts.given_fields(made) else unscaled(made)
    return type(made) is type(owner) and _layout(made) == _layout(owner)


def _gives_layout(owner: Any, way: Way) -> bool:
    with contextlib.suppress(TypeError, ValueError):  # Such as a batch that is too large to form.
        return _has_layout(owner, eqx.filter_eval_shape(lambda: way(owner)))
    return False


def _layout(tree: Any) -> list[Any]:
    """A pytree's classes and shapes, without its static fields."""
    every = (part for _, part in parts.walk(tree, everything=True))
    return [stored_type(part)[0] if is_stored(part) else type(part) for part in every]


# The notes.


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct)


def _are_zeros(arrays: Sequence[Any]) -> bool:
    filled = [a for a in arrays if a.size and not is_key(a)]
    return bool(filled) and not is_traced(filled) and not any(a.any() for a in filled)


def _few_weights(owner: Any, arrays: Sequence[Any]) -> np.ndarray | None:
    """Under `vmap` a model's batch axes lead those of its targets, and otherwise they trail."""
    if not (isinstance(owner, Posterior) and arrays and owner._centred is not None):
        return None
    if not 0 < len(owner._model.batch) < owner._centred.ndim - 1:
        return None
    weights = np.zeros(1) if is_traced(arrays[-1]) else np.append(arrays[-1], 0)
    return weights[np.linspace(0, len(weights) - 1, 16, dtype=int)].astype(float)


def _keys(owner: Any) -> dict[parts.Path, Any]:
    """The keys of a factorisation's factor, by their paths among the derived fields."""
    every = dict(parts.walk(parts.derived(owner), everything=True))
    return {
        path: leaf
        for path, leaf in every.items()
        if path and getattr(path[-1], "name", None) == "key"
        if isinstance(owner, Factorization) and parts.is_built_in(every[path[:-1]])
        if getattr(leaf, "dtype", None) == np.uint32
    }


def _keys_for(owner: Any, saved: Sequence[Any]) -> dict[parts.Path, Any]:
    """A value for each of the skeleton's keys: the file's own, where they correspond."""
    own = _keys(owner)
    shapes = lambda keys: [key.shape for key in keys]
    if own and shapes(saved) != shapes(own.values()):  # An old factor holds its operator's arrays.
        given = [x for x in jax.tree.leaves(owner._op) if getattr(x, "dtype", None) == np.uint32]
        saved = [key for key in saved if not any(np.array_equal(key, x) for x in given)]
    if not own or not saved:
        saved = [kept(leaf, "the key of a factorisation") for leaf in own.values()]
    elif shapes(saved) != shapes(own.values()):
        # The parts that need keys are others now, so theirs are drawn from the first saved one.
        rng = np.random.default_rng(np.ravel(saved[0]))
        saved = [rng.integers(2**32, size=key.shape, dtype=np.uint32) for key in own.values()]
    return dict(zip(own, map(jnp.asarray, saved), strict=True))
