"""A user's log-likelihood, as a sum of terms that each read one latent value."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from structops._core.derivatives import constant
from structops._core.tracing.closure import Hoisted, hoist
from structops.ragged._ragged import Ragged

Column = Float[Array, "*batch n 1"]


class Local(NamedTuple):
    """Each term, its slope, and its curvature, which is minus its second derivative."""

    terms: Column
    slopes: Column
    curvatures: Column


class Likelihood(eqx.Module):
    """Its methods take the latent values less their `mean`. Only terms that are `seen` count."""

    fn: Hoisted
    mean: Column
    seen: Bool[Array, "*batch n 1"] | None

    def terms(self, f: Column) -> Column:
        f = self.mean + f
        if self.seen is None:
            return self.fn(f)
        return jnp.where(self.seen, self.fn(jnp.where(self.seen, f, constant(f))), 0)

    def slopes(self, f: Column) -> Column:
        return derivative(self.terms)(f)

    def curvatures(self, f: Column) -> Column:
        return -derivative(self.slopes)(f)

    def near(self, f: Column) -> Local:
        return Local(self.terms(f), self.slopes(f), self.curvatures(f))

    def without_gaps(self, f: Column) -> "Likelihood":
        """The same at `f`, with stand-ins for the data that make unseen terms non-finite.

        A weight of 0 on such a term would leave a NaN in the gradient of each parameter it reads.
        """
        if self.seen is None or not f.size:
            return self
        at = lambda fn: constant(fn)(constant(self.mean + f))
        own = at(self.fn)
        seen: Any = self.seen
        is_lost = ~seen & ~jnp.isfinite(own)

        def filled(a: Array) -> Array:
            if not jnp.issubdtype(a.dtype, jnp.floating):
                return a
            if a.size == f.size:  # It is likely to have an entry for each term.
                first = constant(a).ravel()[jnp.argmax(seen)]
                return jnp.where(is_lost.reshape(a.shape) & (a != first), first, a)
            least = jnp.min(constant(a), where=jnp.isfinite(a), initial=jnp.inf)
            return jnp.where(jnp.isnan(a), least, a)

        fn = jax.tree.map(filled, self.fn)
        is_same = jnp.isclose(at(fn), own, 8 * jnp.finfo(f.dtype).eps, 0)
        is_same = jnp.all(is_same, where=self.seen)
        fn = jax.tree.map(lambda a, b: jnp.where(is_same, a, b), fn, self.fn)
        return Likelihood(fn, self.mean, self.seen)

    def couples(self, f: Column, size: Float[Array, "*batch 1 1"]) -> Bool[Array, "*batch 1 1"]:
        """Whether a term or its slope reads another point. `size` bounds their derivatives.

        If none does, then weights on the terms only scale each point's own derivative. Powers of
        two do so without rounding.
        """
        weights = jnp.asarray(np.outer([1, 2, 4, 8], [1, -1]).ravel(), f.dtype)[codes(f.shape, 3)]
        sides, errors = jnp.stack([jnp.ones_like(f), weights]), jnp.zeros_like(f)
        for fn in (self.terms, self.slopes):
            ((plain, weighted),) = jax.vmap(jax.vjp(fn, f)[1])(sides)
            errors = jnp.maximum(errors, jnp.abs(weighted / weights - plain))
        return errors.max(-2, keepdims=True, initial=0) > 100 * jnp.finfo(f.dtype).eps * size


def derivative(fn: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """That of an elementwise function. Reverse mode serves a `custom_vjp` too."""
    return jax.grad(lambda f: fn(f).sum())


def codes(shape: tuple[int, ...], bits: int) -> Array:
    """Integers of so many bits that look random, by Fibonacci hashing. Adjacent ones differ."""
    index = jnp.arange(np.prod(shape, dtype=int), dtype=jnp.uint32).reshape(shape)
    return (index * np.uint32(2654435769)) >> np.uint32(32 - bits)


def as_likelihood(
    fn: Any, mean: Float[Array, "*batch n"], seen: Any, shaped: Callable[[Array], Any]
) -> Likelihood:
    """`fn`, which takes `shaped(f)`. Its terms may have more batch axes, as its targets do."""
    if not callable(fn):
        raise TypeError(
            "log_likelihood must be a function of the latent values, such as "
            f"lambda f: counts * f - jnp.exp(f), but got {type(fn).__name__}."
        )

    def log_likelihood(f: Column) -> Column:
        given = shaped(f[..., 0])
        found = fn(given)
        terms, own = (a.values if isinstance(a, Ragged) else a for a in (found, given))
        if isinstance(found, Ragged) and isinstance(given, Ragged):
            terms = found._matched(given, "log_likelihood's terms and its argument").values
        if not isinstance(terms, jax.Array) or not jnp.issubdtype(terms.dtype, jnp.floating):
            raise TypeError(f"log_likelihood must return an array of floats, but got {found!r}.")
        core = own.shape[f.ndim - 2 :]
        batch = terms.shape[: terms.ndim - len(core)]
        is_outer = batch != f.shape[:-2] and core[0] > 1 and batch[-1:] == core[:1]
        is_short = len(batch) < f.ndim - 2 or (batch and isinstance(given, Ragged))
        if terms.shape != batch + core or is_outer or is_short:
            raise ValueError(
                f"log_likelihood must give one term for each latent value, of shape {own.shape}, "
                f"but got shape {terms.shape}. Don't sum the terms, or use a column of targets."
            )
        return terms.reshape(*batch, *f.shape[-2:]).astype(f.dtype)

    column = mean[..., None]
    found = hoist(log_likelihood, column)
    if found.result.shape != column.shape:
        column = jnp.broadcast_to(column, np.broadcast_shapes(column.shape, found.result.shape))
        found = hoist(log_likelihood, column)
        if found.result.shape != column.shape:
            raise ValueError(
                f"log_likelihood must give one term for each latent value, but has the batch shape "
                f"{found.result.shape[:-2]} for values of the batch shape {column.shape[:-2]}."
            )
    seen = None if seen is None else jnp.broadcast_to(seen[..., None], column.shape)
    return Likelihood(found, column, seen)
