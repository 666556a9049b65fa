"""Batches of samples that differ in length, and operations on each of their segments."""

from structops.ragged._nested import Nested
from structops.ragged._operations.attention import attention
from structops.ragged._operations.gather import scatter, take
from structops.ragged._operations.order import quantile, sort, top_k
from structops.ragged._operations.reduce import (
    argmax,
    argmin,
    logsumexp,
    max,
    mean,
    min,
    prod,
    std,
    sum,
    var,
)
from structops.ragged._operations.scan import scan
from structops.ragged._operations.transform import (
    broadcast,
    concatenate,
    convolve,
    cumsum,
    equal,
    log_softmax,
    shift,
    softmax,
)
from structops.ragged._ragged import Ragged

__all__ = [
    "Nested",
    "Ragged",
    "argmax",
    "argmin",
    "attention",
    "broadcast",
    "concatenate",
    "convolve",
    "cumsum",
    "equal",
    "log_softmax",
    "logsumexp",
    "max",
    "mean",
    "min",
    "prod",
    "quantile",
    "scan",
    "scatter",
    "shift",
    "softmax",
    "sort",
    "std",
    "sum",
    "take",
    "top_k",
    "var",
]
