"""How every entry point is compiled."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax

from structops._core import compiling
from structops._core.arrays import own_settings
from structops.linalg._protocol.plan import REGISTERED
from structops.linalg._protocol.positions import located, not_folded
from structops.operators._composites.product import Product
from structops.operators._composites.scaled import with_leaves
from structops.operators._ragged.blocks import RaggedBlocks
from structops.operators._sharding.devices import on_devices


@dataclasses.dataclass(frozen=True)
class _SameAs:
    """Stands for the leaf at `index`."""

    index: int


def compiled(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` under `jit`, with products at full precision on every platform.

    An array that a product or a ragged sum holds twice stays one array. So `A @ A.T` is seen to be
    symmetric, and two kernels to have the same times. Concrete sparse positions stay known.
    """

    @compiling.jit
    def precise(_rules: Hashable, *args: Any) -> Any:
        leaves = jax.tree.leaves(args := not_folded(args))
        args = jax.tree.map(lambda x: leaves[x.index] if isinstance(x, _SameAs) else x, args)
        with own_settings():
            return on_devices(fn, *args)

    # The rules are an argument so that a new one is not hidden by an earlier compilation.
    return lambda *args: precise(
        frozenset(REGISTERED.values()), *_without_repeats(located(with_leaves(args)))
    )


def _without_repeats(args: Any) -> Any:
    is_holder = lambda x: isinstance(x, Product | RaggedBlocks)
    holders = filter(is_holder, jax.tree.leaves(args, is_leaf=is_holder))
    parts = [x if isinstance(x, Product) else [k.x for k in x.kernels[1:]] for x in holders]
    held = {id(leaf) for leaf in jax.tree.leaves(parts) if eqx.is_array(leaf) and leaf.size}
    if not held:
        return args
    leaves, tree = jax.tree.flatten(args)
    first: dict[int, int] = {}
    for i, leaf in enumerate(leaves):
        if id(leaf) in held and first.setdefault(id(leaf), i) != i:
            leaves[i] = _SameAs(first[id(leaf)])
    return jax.tree.unflatten(tree, leaves)
