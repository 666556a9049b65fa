"""All that this package knows of `linalg` and `gp` beyond their public names."""

from structops.gp._conditional import Conditional
from structops.gp._model import Model
from structops.linalg._structures.functions.lazy import MatrixFunction
from structops.linalg._structures.grid.triangle import TriangularGrid
from structops.linalg._structures.inverse import Inverse
from structops.linalg._structures.low_rank.cholesky import Semiseparable
from structops.linalg._structures.roots import Root
from structops.linalg._structures.series.root import FilterRoot
from structops.linalg._structures.vecchia.matrix import Conditioned, Vecchia

__all__ = [
    "Conditional",
    "Conditioned",
    "FilterRoot",
    "Inverse",
    "MatrixFunction",
    "Model",
    "Root",
    "Semiseparable",
    "TriangularGrid",
    "Vecchia",
]
