"""What version 3 saved. It holds no derived arrays, so one case serves for each kind of owner.

As in `cases.py`, the files were made from these functions, so a case must never change.
"""

from tests.release import cases as v1
from tests.release import cases_v2 as v2

_NAMES = [
    *(name for name in v1.STABLE if not name.startswith(("factorize", "inv", "sqrt"))),
    *("hidden-arrays", "cosine", "oscillator", "fields", "outputs", "entries", "band", "vecchia"),
    *("masked", "conditional", "model", "factorize-cg-keyed", "factorize-cg-keyed-stack"),
    *("factorize-ragged", "factorize-long-series", "factorize-rule-module", "factorize-vmap"),
    *("inv-woodbury", "inv-lu-transposed", "inv-ragged", "inv-vecchia", "inv-long-series"),
    *("sqrt-shifted-kron", "sqrt-iterative", "sqrt-inducing", "sqrt-ragged", "sqrt-by-segment"),
    *("cholesky-ragged", "cholesky-low-rank", "cholesky-grid", "cholesky-series"),
    *("posterior-masked", "posterior-graph", "posterior-batch", "posterior-ragged"),
    *v2.FORMULAS,
    *("gram-scaled", "function-difference", "function-gram"),
]
CASES = {name: (v1.CASES | v2.CASES)[name] for name in _NAMES}
