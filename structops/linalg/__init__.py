"""What to do with a matrix: solves and log-determinants that follow its structure."""

from structops.linalg._api import factorize, inv_quad_logdet, logdet, solve
from structops.linalg._factorization import Factorization
from structops.linalg._functions import cholesky, inv, sqrt
from structops.linalg._neighbors.graph import neighbors
from structops.linalg._neighbors.vecchia import vecchia
from structops.linalg._report import Info
from structops.linalg._routing import table as _table  # noqa: F401  It fills the table.
from structops.linalg._routing.explain import explain
from structops.linalg._routing.registered import register
from structops.linalg._solvers import CG, GMRES, LU, Cholesky
from structops.linalg._spectral.eigh import eigh

__all__ = [
    "CG",
    "GMRES",
    "LU",
    "Cholesky",
    "Factorization",
    "Info",
    "cholesky",
    "eigh",
    "explain",
    "factorize",
    "inv",
    "inv_quad_logdet",
    "logdet",
    "neighbors",
    "register",
    "solve",
    "sqrt",
    "vecchia",
]
