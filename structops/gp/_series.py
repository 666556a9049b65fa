"""Predictions on a time series, from the Kalman smoother."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from structops.linalg._markov.factor import MarkovFactor, total_state
from structops.linalg._markov.latent import latent
from structops.linalg._markov.segments import FilteredSegments
from structops.linalg._report import Report, nan_if_failed, raise_if_failed
from structops.operators._base import Operator
from structops.ragged._layout import lookup, rows


def filter_of(factor: Any, cross: Operator | None) -> MarkovFactor | None:
    """The filter that `factor` is, if it can predict at the columns of `cross`."""
    factor = factor.filter if isinstance(factor, FilteredSegments) else factor
    serves = isinstance(factor, MarkovFactor) and cross is not None and total_state(cross) < jnp.inf
    return factor if serves else None


def smooths_means(factor: MarkovFactor) -> bool:
    """In float64, a product with the weights has digits to spare, and is quicker."""
    return factor.working == jnp.float32


def moments(
    factor: MarkovFactor, cross: Any, y: Float[Array, "n k"] | None = None
) -> tuple[Float[Array, "m k"], Float[Array, " m"]]:
    """The means and the variances at the columns of `cross`, for one series or for many."""
    *found, status = latent(factor, cross, y)
    raise_if_failed(Report.exact(status, factor.working))
    if factor.rows is not None:
        new = cross.layouts[1]
        found = [factor.rows._spoil(jnp.where(rows(new.slot_mask, a), a, 0)) for a in found]
        status = lookup(status, new.segment_ids)
    return nan_if_failed(found[0], status), nan_if_failed(found[1], status)
