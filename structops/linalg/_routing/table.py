"""The table of rules: a row for each structure. A view's `kind` chooses the row."""

from structops.linalg._factors.inverse import Inverse
from structops.linalg._markov.root import FilterRoot
from structops.linalg._neighbors.vecchia import Conditioned, Vecchia
from structops.linalg._routing.dispatch import TABLE, Rule
from structops.linalg._rules import (
    banded,
    blocks,
    diagonal,
    effects,
    functions,
    grid,
    kronecker,
    low_rank,
    markov,
    products,
    ragged,
    triangular,
    vecchia,
)
from structops.linalg._spectral.root import Root
from structops.linalg._triangular.grid import TriangularGrid
from structops.linalg._triangular.low_rank import Semiseparable
from structops.operators._composites.block_diagonal import BlockDiagonal
from structops.operators._composites.concatenated import Concatenated
from structops.operators._composites.kronecker import Kronecker
from structops.operators._composites.product import Product
from structops.operators._composites.sum import Sum
from structops.operators._composites.transposed import Transposed
from structops.operators._matrices.banded import Banded
from structops.operators._matrices.diagonal import Diagonal
from structops.operators._matrices.kernel import Kernel
from structops.operators._matrices.low_rank import LowRank
from structops.operators._matrices.sparse import Sparse
from structops.operators._matrices.triangular import Triangular
from structops.operators._matrices.zero import Zero
from structops.operators._ragged.blocks import RaggedBlocks
from structops.operators._ragged.function import SegmentFunction

ROWS: dict[type, Rule] = {
    Diagonal: diagonal.RULE,
    Zero: diagonal.ZERO_RULE,
    LowRank: low_rank.RULE,  # Any matrix that has a term of low rank.
    Banded: banded.RULE,  # Any sum or product of bands and diagonals.
    Sparse: effects.RULE,  # Terms `Z @ G @ Z.T` with a sparse `Z`, and a diagonal.
    BlockDiagonal: blocks.RULE,
    Concatenated: grid.RULE,
    Kronecker: kronecker.RULE,
    Sum: markov.SUM_RULE,  # A core of several terms: kernels on times, or Kronecker products.
    Kernel: markov.RULE,
    FilterRoot: markov.ROOT_RULE,
    Triangular: products.TRIANGULAR_RULE,
    Semiseparable: triangular.SEMISEPARABLE_RULE,
    TriangularGrid: triangular.GRID_RULE,
    Product: products.RULE,
    Transposed: products.TRANSPOSED_RULE,
    RaggedBlocks: ragged.RULE,
    SegmentFunction: ragged.RULE,
    Vecchia: vecchia.RULE,
    Conditioned: vecchia.RULE,
    Inverse: functions.INVERSE_RULE,
    Root: functions.ROOT_RULE,
}
TABLE.update(ROWS)
