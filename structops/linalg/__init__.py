"""What to do with a matrix: solves and log-determinants that follow its structure."""

from structops.linalg._api.eigh import eigh
from structops.linalg._api.explain import explain
from structops.linalg._api.factorization import Factorization
from structops.linalg._api.functions import cholesky, inv, sqrt
from structops.linalg._api.matrix_function import expm, matrix_function
from structops.linalg._api.register import register
from structops.linalg._api.solves import factorize, inv_quad_logdet, logdet, solve
from structops.linalg._api.svd import lstsq, svd
from structops.linalg._api.traces import diagonal, trace
from structops.linalg._protocol.positions import SparseCholesky
from structops.linalg._protocol.report import Info
from structops.linalg._protocol.solvers import CG, GMRES, LU, Cholesky
from structops.linalg._structures.vecchia.graph import Neighbors, neighbors  # noqa: F401
from structops.linalg._structures.vecchia.matrix import vecchia

__all__ = [
    "CG",
    "GMRES",
    "LU",
    "Cholesky",
    "Factorization",
    "Info",
    "SparseCholesky",
    "cholesky",
    "diagonal",
    "eigh",
    "explain",
    "expm",
    "factorize",
    "inv",
    "inv_quad_logdet",
    "logdet",
    "lstsq",
    "matrix_function",
    "neighbors",
    "register",
    "solve",
    "sqrt",
    "svd",
    "trace",
    "vecchia",
]
