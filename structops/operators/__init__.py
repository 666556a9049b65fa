"""What a matrix is: one structure a file."""

from structops.operators._algebra import psd
from structops.operators._base import Operator
from structops.operators._batching.mapping import vmap
from structops.operators._batching.repeat import repeat
from structops.operators._batching.stack import stack
from structops.operators._composites.block_diagonal import block_diag
from structops.operators._composites.concatenated import block, concatenate
from structops.operators._composites.kronecker import kron
from structops.operators._grams import gram
from structops.operators._matrices.banded import Banded
from structops.operators._matrices.dense import Dense
from structops.operators._matrices.derivative import gauss_newton, hessian, jacobian
from structops.operators._matrices.diagonal import Diagonal, Identity
from structops.operators._matrices.function import Function
from structops.operators._matrices.kernel import Kernel
from structops.operators._matrices.low_rank import LowRank
from structops.operators._matrices.sparse import Sparse
from structops.operators._matrices.toeplitz import Toeplitz
from structops.operators._matrices.triangular import Triangular
from structops.operators._matrices.zero import Zero
from structops.operators._sharding.shard import shard

__all__ = [
    "Banded",
    "Dense",
    "Diagonal",
    "Function",
    "Identity",
    "Kernel",
    "LowRank",
    "Operator",
    "Sparse",
    "Toeplitz",
    "Triangular",
    "Zero",
    "block",
    "block_diag",
    "concatenate",
    "gauss_newton",
    "gram",
    "hessian",
    "jacobian",
    "kron",
    "psd",
    "repeat",
    "shard",
    "stack",
    "vmap",
]
