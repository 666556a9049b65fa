"""The fallback: a general method that takes over when the program runs and a fast one fails.

It sits in a branch of the program. It costs no time and touches no memory unless it is taken, its
derivatives keep nothing from the forward pass, and under `vmap` only the members that failed take
it, one at a time. Each branch must be compiled, so where it can, a fallback runs on constants,
beneath the implicit derivatives.
"""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray, UInt32

from structops._core.arrays import own_settings, weakly_typed
from structops._core.derivatives import constant
from structops._core.tiles import Tiling, plain_type, tiled
from structops._core.unchecked import unchecked
from structops.linalg._protocol.factor import Factor
from structops.linalg._protocol.report import Report, Status, either
from structops.operators._base import Operator
from structops.operators._sharding.devices import with_mesh
from structops.ragged._layout import lookup
from structops.ragged._ragged import Ragged


def stored_key(key: PRNGKeyArray | None) -> tuple[Any, Any]:
    """A key's data, which unlike a typed key can be saved, and its generator."""
    if key is None or not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        return key, None
    kind = jax.random.key_impl(key)
    is_default = kind == jax.config.values["jax_default_prng_impl"]
    return jax.random.key_data(key), None if is_default else kind


def typed_key(data: Any, kind: Any) -> Any:
    return None if data is None else jax.random.wrap_key_data(data, impl=kind)


class Fallback(eqx.Module):
    """`make(op, key)` gives the factor to fall back on, which `so.explain` calls `name`.

    It backs a method's solves alone, unless the method can fail as a `whole`.
    """

    key: UInt32[Array, " _"] | None
    key_kind: Any = eqx.field(static=True)
    name: str = eqx.field(static=True)
    make: Callable[[Operator, Any], Factor] = eqx.field(static=True)
    whole: bool = eqx.field(static=True)
    iterates: bool = eqx.field(static=True)

    def __init__(
        self, name: str, make: Any, key: PRNGKeyArray | None, whole: bool, iterates: bool
    ) -> None:
        self.name, self.make, self.whole, self.iterates = name, make, whole, iterates
        self.key, self.key_kind = stored_key(key)

    @property
    def has_logdet(self) -> bool:
        return not self.iterates or self.key is not None

    def factor(self, op: Operator) -> Any:
        return self.make(op, typed_key(self.key, self.key_kind))


def is_curable(status: Int[Array, "*segments"]) -> Bool[Array, "*segments"]:
    """Whether this is a failure that another method might not share."""
    return (status != 0) & (status != Status.NON_FINITE)


def or_else(
    failed: Bool[Array, "*segments"],
    found: Any,
    report: Report,
    instead: Callable[..., tuple[Any, Report]],
    *args: Any,
    layout: Ragged | None = None,
) -> tuple[Any, Report]:
    """`(found, report)`, or where they have `failed`, `instead(*args)`.

    With a `layout`, `found` has a row for each slot, and only the failed segments are replaced.
    """

    def again(*args: Any) -> Any:
        other, last = instead(*args)
        return other, last[:4]

    other, last = _branch(failed.any(), (found, report[:4]), again, *args)
    by_row = failed if layout is None else lookup(failed, layout.segment_ids)[:, None]
    found = jax.tree.map(functools.partial(jnp.where, by_row), other, found)
    chosen = Report(*jax.tree.map(functools.partial(jnp.where, failed), last, report[:4]))
    steps, flag = jnp.maximum(chosen.steps, report.steps), either(failed, report.fallback)
    return found, constant(chosen._replace(steps=steps, fallback=flag))


def at_once(
    like: Any, dtype: Any, instead: Callable[..., tuple[Any, Report]], *args: Any
) -> tuple[Any, Report]:
    """`instead(*args)`, with the types of `like`. Under `vmap` its members still take turns."""
    return or_else(jnp.asarray(True), like, Report.exact(0, dtype), instead, *args)


def if_needed(needed: Bool[Array, ""], usual: Any, fn: Callable[..., Any], *args: Any) -> Any:
    """`fn(*args)` if it is `needed`, and else the pytree `usual`, whose types it must have."""
    other = _branch(needed, usual, fn, *args)
    return jax.tree.map(functools.partial(jnp.where, needed), other, usual)


@dataclasses.dataclass(frozen=True)
class _Branch(Tiling):
    """One tile, which runs only if the first input is true, and otherwise gives zeros."""

    layout_inputs: ClassVar[int] = sys.maxsize  # So the members of any batch take turns.

    def run(self, on_cpu: bool, *args: Array) -> list[Array]:
        def taken() -> list[Array]:
            with own_settings():
                return list(self.function(*args))

        zeros = lambda: [jnp.zeros(result.shape, result.dtype) for result in self.results]
        return jax.lax.cond(args[0], taken, zeros)

    def in_turn(self, loop: Callable[..., list[Array]], size: int, *args: Array) -> list[Array]:
        """The loop is itself a branch, since it would slice each member's arrays for nothing."""
        results = tuple(jax.ShapeDtypeStruct((size, *r.shape), r.dtype) for r in self.results)
        outer = _Branch(lambda _, *args: loop(*args), (None, *self.inputs), self.outputs, results)
        return tiled(outer, jnp.any(args[0]), *args)


def _branch(needed: Bool[Array, ""], usual: Any, fn: Callable[..., Any], *args: Any) -> Any:
    """`fn(*args)` if it is `needed`, and else zeros like `usual`. Nothing in it can raise."""
    arrays, rest = eqx.partition(with_mesh(args, None), eqx.is_array)
    leaves, tree = jax.tree.flatten(arrays)
    results = tuple(map(plain_type, jax.tree.leaves(usual)))

    weak = [getattr(leaf, "weak_type", False) for leaf in leaves]  # The primitive forgets these.

    def flat(_: Array, *given: Array) -> list[Array]:
        leaves = [weakly_typed(x) if is_weak else x for x, is_weak in zip(given, weak, strict=True)]
        with own_settings():
            found = jax.tree.leaves(
                unchecked(fn)(*eqx.combine(jax.tree.unflatten(tree, leaves), rest))
            )
        return [x.astype(result.dtype) for x, result in zip(found, results, strict=True)]

    branch = _Branch(flat, (None,) * (1 + len(leaves)), (None,) * len(results), results)
    return jax.tree.unflatten(jax.tree.structure(usual), tiled(branch, needed, *leaves))
