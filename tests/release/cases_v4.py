"""What version 4 saved otherwise than version 3.

As in `cases.py`, the files were made from these functions, so a case must never change.
"""

import structops as so
from tests.release import cases as v1
from tests.release import cases_v2 as v2

gram = lambda part: v1.of(so.gram, lambda a: a @ a.mT, part)
CASES = v2.FORMULAS | {"so-gram": gram(v1.triangular), "so-gram-kron": gram(v1.kron)}
