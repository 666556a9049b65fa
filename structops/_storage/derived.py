"""The parts of a saved pytree that follow from an operator in it, and can be made again."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from structops._storage.leaves import is_key, kept, with_type_of
from structops.linalg import Factorization, factorize, inv, sqrt
from structops.linalg._structures.inverse import Inverse
from structops.linalg._structures.iterative.root import IterativeRoot
from structops.linalg._structures.roots import Root
from structops.operators import Dense, Operator, psd
from structops.operators._base import transpose
from structops.operators._batching.members import Members
from structops.operators._batching.stack import Stack, batch_of
from structops.operators._composites.scaled import Scaled, unscaled
from structops.operators._ragged.kernel import RaggedKernel


def has_derived(part: Any) -> bool:
    return isinstance(part, Factorization | Inverse | Root)


def count_given(owner: Any) -> int:
    """How many fields come before the derived ones: the operator, after any marker."""
    return 1 if isinstance(owner, Factorization) else 2


def each_mapped(fn: Callable[..., Any], op: Operator) -> Callable[..., Any]:
    """`fn`, mapped over the axes that lead all of `op`'s leaves."""
    for _ in op._mapped_shape:
        fn = jax.vmap(fn)
    return fn


def remake(owner: Any, keys: Sequence[np.ndarray]) -> Any:
    """`owner` with its derived leaves computed from its operator. `keys` are the saved factor's.

    How `owner` was first made is not recorded in full, so this takes the first way of making it
    that gives the skeleton's classes and shapes. Any of them gives a right factor.
    """
    op = owner._op if isinstance(owner, Factorization) else owner.op
    saved_keys = _keys_for(owner, keys)
    ways = list(_ways(owner, op, _first_key(saved_keys)))
    layout = _layout(_derived(owner))
    for way in ways:
        if _layout(_derived(eqx.filter_eval_shape(way, op))) == layout:
            return _with_derived(owner, _derived(way(op)), saved_keys)
    return ways[0](op)


def _ways(owner: Any, op: Operator, key: Any) -> Iterator[Callable[[Operator], Any]]:
    """Without `throw`, a result has a scale that the file holds already, so that is left out."""
    make: Callable[[Operator], Any]
    if isinstance(owner, Factorization):
        make = functools.partial(factorize, key=key, solver=owner._solver, throw=owner._throw)
        if not isinstance(op, RaggedKernel):
            yield make
        yield each_mapped(make, op)
    elif isinstance(owner, Inverse):
        make = lambda op: unscaled(inv(op, solver=owner.solver, throw=owner.throw))
        yield make
        yield each_mapped(make, op)
        yield each_mapped(lambda op: transpose(make(transpose(op))), op)
    else:
        throw = getattr(owner, "throw", True)
        for solver in dict.fromkeys([getattr(owner, "solver", None), None]):
            make = functools.partial(_root, solver=solver, throw=throw)
            yield make
            yield each_mapped(make, op)


def _root(op: Operator, **options: Any) -> Operator:
    return unscaled(sqrt(op, **options))


def _children(part: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten(part, is_leaf=lambda child: child is not part)


def _derived(owner: Any) -> list[Any]:
    return _children(owner)[0][count_given(owner) :]


def _layout(part: Any) -> Any:
    """A pytree's classes and shapes, without its static fields. All keys are alike."""
    if not jax.tree_util.all_leaves([part]):
        return type(part), [_layout(child) for child in _children(part)[0]]
    if is_key(part):
        part = jax.eval_shape(jax.random.key_data, part)
    return getattr(part, "shape", ())


def _is_key_at(path: Any) -> bool:
    return getattr(path[-1], "name", None) == "key"


def _keys_for(owner: Any, saved: Sequence[np.ndarray]) -> list[Any]:
    """A value for each of the factor's keys: the file's own, where they correspond."""
    own = [leaf for path, leaf in jax.tree.leaves_with_path(_derived(owner)) if _is_key_at(path)]
    if not own or not saved:
        return [kept(leaf, "the key of a factorisation") for leaf in own]
    if [key.shape for key in saved] == list(map(_layout, own)):
        return [with_type_of(jnp.asarray(key), leaf) for key, leaf in zip(saved, own, strict=True)]
    # The parts that need keys are others now, so theirs are drawn from the first that was saved.
    rng = np.random.default_rng(saved[0].ravel())
    draw = lambda leaf: jnp.asarray(rng.integers(2**32, size=_layout(leaf), dtype=np.uint32))
    return [with_type_of(draw(leaf), leaf) for leaf in own]


def _first_key(keys: Sequence[Any]) -> Any:
    if not keys:
        return None
    return keys[0].ravel()[0] if is_key(keys[0]) else keys[0].reshape(-1, keys[0].shape[-1])[0]


def _with_derived(owner: Any, made: list[Any], keys: Sequence[Any]) -> Any:
    """The leaves of `made`, and `keys`, in `owner`'s structure and types."""
    unused = iter(keys)

    def choose(path: Any, leaf: Any, value: Any) -> Any:
        if _is_key_at(path):
            return next(unused)
        return with_type_of(value, leaf) if isinstance(value, jax.Array) else value

    old, inner = jax.tree.flatten_with_path(_derived(owner))
    new = [choose(*pair, value) for pair, value in zip(old, jax.tree.leaves(made), strict=True)]
    children, outer = _children(owner)
    return outer.unflatten([*children[: count_given(owner)], *jax.tree.unflatten(inner, new)])


def with_dense_roots(part: Any) -> Iterator[Any]:
    """Skeletons for `part` as version 1 saved it, if that formed a root which is now lazy."""
    if _is_lazy_root(part):
        yield _dense_like(part)
    elif isinstance(part, Scaled) and _is_lazy_root(part.op):
        yield _dense_like(part)  # Without `throw`, a dense root took the scale into its entries.
    elif isinstance(part, Members) and (regrouped := _regrouped(part)) is not None:
        yield regrouped
    elif isinstance(part, Stack) and (regrouped := _regrouped(part.members)) is not None:
        yield batch_of(regrouped)


def _is_lazy_root(part: Any) -> bool:
    return isinstance(part, Root) and not isinstance(part, IterativeRoot)


def _dense_like(op: Operator) -> Operator:
    return jax.eval_shape(lambda: psd(Dense(jnp.zeros(op.shape, op.dtype))))


def _regrouped(members: Members) -> Members | None:
    """Dense roots of one size shared a group, which roots of different structures do not."""
    groups = members.groups
    if not any(map(_is_lazy_root, groups)) or any(len(g._mapped_shape) > 1 for g in groups):
        return None
    dense = [_dense_like(group) if _is_lazy_root(group) else group for group in groups]
    merged = eqx.filter_eval_shape(lambda groups: Members.assemble(groups, members.places()), dense)
    return merged if len(merged.groups) < len(groups) else None
