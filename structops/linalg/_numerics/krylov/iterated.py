"""Where an iteration ended."""

from typing import NamedTuple

from jaxtyping import Array, Bool, Float, Int


class Iterated(NamedTuple):
    """A solution and the facts about it. Whether it is good enough is for the caller to judge."""

    x: Float[Array, "n k"]
    residual: Float[Array, " k"]  # Relative, and recomputed from `x`.
    stalled: Bool[Array, " k"]  # Whether rounding has stopped all progress.
    steps: Int[Array, ""]
    non_finite: Bool[Array, ""]
    not_positive: Bool[Array, ""] | bool = False
