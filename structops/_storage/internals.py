"""All that this package knows of `linalg` and `gp` beyond their public names."""

from structops.gp._conditional import Conditional
from structops.gp._model import Model
from structops.linalg._factors.inverse import Inverse
from structops.linalg._markov.root import FilterRoot
from structops.linalg._neighbors.vecchia import Conditioned, Vecchia
from structops.linalg._spectral.root import Root
from structops.linalg._triangular.grid import TriangularGrid
from structops.linalg._triangular.low_rank import Semiseparable

__all__ = [
    "Conditional",
    "Conditioned",
    "FilterRoot",
    "Inverse",
    "Model",
    "Root",
    "Semiseparable",
    "TriangularGrid",
    "Vecchia",
]
