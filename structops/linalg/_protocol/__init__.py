"""What a structure gives the core, and what the core gives it.

These names, with the public calls, are all that another package may use of `linalg`.
"""

from structops.linalg._protocol.compiled import compiled
from structops.linalg._protocol.factor import Factor
from structops.linalg._protocol.report import checked, nan_if_failed
from structops.linalg._protocol.solvers import Solver, check_direct, check_options
from structops.linalg._protocol.view import Difference, read

__all__ = [
    "Difference",
    "Factor",
    "Solver",
    "check_direct",
    "check_options",
    "checked",
    "compiled",
    "nan_if_failed",
    "read",
]
