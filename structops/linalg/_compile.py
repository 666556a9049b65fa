"""How every entry point is compiled."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax

from structops._core.arrays import own_settings
from structops.linalg._routing.dispatch import TABLE
from structops.operators._composites.product import Product
from structops.operators._sharding.devices import on_devices


@dataclasses.dataclass(frozen=True)
class _SameAs:
    """Stands for the leaf at `index`."""

    index: int


def compiled(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` under `jit`, with products at full precision on every platform.

    An array that a product holds twice stays one array, so that `A @ A.T` is seen to be symmetric.
    """

    @eqx.filter_jit
    def precise(_rules: Hashable, *args: Any) -> Any:
        leaves = jax.tree.leaves(args)
        args = jax.tree.map(lambda x: leaves[x.index] if isinstance(x, _SameAs) else x, args)
        with own_settings():
            return on_devices(fn, *args)

    # The rules are an argument so that a new one is not hidden by an earlier compilation.
    return lambda *args: precise(frozenset(TABLE.values()), *_without_repeats(args))


def _without_repeats(args: Any) -> Any:
    is_product = lambda x: isinstance(x, Product)
    products = list(filter(is_product, jax.tree.leaves(args, is_leaf=is_product)))
    if not products:
        return args
    held = {id(leaf) for leaf in jax.tree.leaves(products) if eqx.is_array(leaf) and leaf.size}
    leaves, tree = jax.tree.flatten(args)
    first: dict[int, int] = {}
    for i, leaf in enumerate(leaves):
        if id(leaf) in held and first.setdefault(id(leaf), i) != i:
            leaves[i] = _SameAs(first[id(leaf)])
    return jax.tree.unflatten(tree, leaves)
