"""How smooth a formula of a few numbers is where it switches from one piece to another.

`where(x > 0, x, 0)` and `where(x > 0, 1, 0)` have the same equations, and only their values tell
that one is continuous. So a formula is evaluated in NumPy, on both sides of each place where the
switch flips, for many values of its other inputs.
"""

import enum
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

_SAME = "abs sign floor ceil sqrt cbrt square exp exp2 expm1 log log1p sin cos tan sinh cosh tanh"
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in [*_SAME.split(), "trunc", "logaddexp"]},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2", "sinh")},
    **{name: getattr(np, f"logical_{name}") for name in ("and", "or", "xor", "not")},
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "pow": np.power},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"lt_to": np.less, "le_to": np.less_equal, "eq": np.equal, "ne": np.not_equal},
    **{"max": np.maximum, "min": np.minimum, "neg": np.negative, "rem": np.fmod, "round": np.rint},
    **{"erf": special.erf, "erfc": special.erfc, "erf_inv": special.erfinv},
    **{"logistic": special.expit, "is_finite": np.isfinite, "rsqrt": lambda x: x**-0.5},
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "first_largest": lambda *rows: np.argmax(np.broadcast_arrays(*rows), 0),
    "select_n": lambda which, *cases: np.select([which == i for i in range(len(cases))], cases),
}
STEPS = {"lt", "le", "gt", "ge", "lt_to", "le_to", "sign", "floor", "ceil", "round", "trunc"}
"""The functions that are constant between their jumps."""
PIECES: dict[str, Callable[..., Any]] = {
    **{name: FUNCTIONS[name] for name in STEPS},
    **dict.fromkeys(["max", "min"], np.greater),
    **dict.fromkeys(["abs", "atan2"], lambda x, *_: x > 0),
    "div": lambda a, b: np.add(a > 0, b > 0, dtype=float),
    "rem": lambda a, b: np.trunc(a / b),
    "clamp": lambda low, x, high: np.sign(x - low) + np.sign(x - high),
}
"""For each function that switches, the piece that its arguments are in."""

# Its points are no round numbers, at which a formula may have a special case.
_SIZES = np.geomspace(1.1e-9, 1.3e12, 140)
_GRID = np.r_[-_SIZES[::-1], _SIZES]
_NOISE = [
    1e-6,
    0.5 + 1e-6,
    1 - 1e-6,
    *(0.5 + np.outer([-1, 1], [1e-3, 0.1, 0.3, 0.45, 0.495]).ravel()),
]
_TRIALS = 24
_MOST_PLACES = 400


class Break(enum.IntEnum):
    """What a formula does where a switch flips."""

    NONE = enum.auto()
    BEND = enum.auto()  # its slope is continuous, and a higher derivative may not be
    KINK = enum.auto()  # its slope jumps
    EDGE = enum.auto()  # it jumps to infinity, as a log-density does where its support ends
    JUMP = enum.auto()


class Input(NamedTuple):
    """A number that a formula is free in."""

    kind: str
    """One of "real", "positive", "integer", "bool" and "uniform"."""
    varies: bool


Formula = tuple[Input | float | tuple[str, tuple[int, ...]], ...]
"""Inputs, constants, and functions of earlier entries. The last entry is the result."""


def _evaluate(formula: Formula, inputs: dict[int, Any]) -> list[Any]:
    values: list[Any] = []
    for i, entry in enumerate(formula):
        if isinstance(entry, tuple) and not isinstance(entry, Input):
            entry = FUNCTIONS[entry[0]](*(values[j] for j in entry[1]))
        values.append(np.asarray(inputs.get(i, entry), float))
    return values


def _trials(formula: Formula) -> dict[int, Any]:
    """A column of values for each input. In half of the rows all are positive, as scales are."""
    rng, columns = np.random.default_rng(0), {}
    for i, entry in enumerate(formula):
        if isinstance(entry, Input):
            x = np.exp(rng.normal(size=_TRIALS) * np.tile([0.3, 1, 3], _TRIALS // 3))
            signed = x * np.where(np.arange(_TRIALS) % 2, rng.choice([-1, 1], _TRIALS), 1)
            kinds = {"real": signed, "integer": np.rint(signed), "bool": x > 1}
            columns[i] = kinds.get(entry.kind, x)[:, None]
    return columns


@functools.lru_cache(maxsize=1024)
@np.errstate(all="ignore")
def break_at(formula: Formula, switch: int) -> Break | None:
    """The worst that happens where the entry `switch` flips, or `None` if it was never seen to."""
    name, arguments = formula[switch]  # type: ignore[misc]
    trials, found = _trials(formula), []

    def piece(inputs: dict[int, Any]) -> Any:
        values = _evaluate(formula[:switch], inputs)
        given = [values[j] for j in arguments]  # type: ignore[union-attr]
        return np.where(np.isnan(sum(given)), np.nan, PIECES[name](*given))

    for i, entry in enumerate(formula[:switch]):
        if not (isinstance(entry, Input) and entry.varies):
            continue
        grid = _SIZES if entry.kind == "positive" else _GRID
        pieces = np.broadcast_to(piece(trials | {i: grid}), (_TRIALS, len(grid)))
        rows, places = np.nonzero(abs(np.diff(pieces)) > 0)
        if not len(rows):
            continue
        kept = np.random.default_rng(0).permutation(len(rows))[:_MOST_PLACES]
        rows, places = rows[kept], places[kept]
        others = {j: column[rows] for j, column in trials.items()}
        low, high, first = grid[places, None], grid[places + 1, None], pieces[rows, places, None]
        for _ in range(42):
            middle = (low + high) / 2
            same = piece(others | {i: middle}) == first
            low, high = np.where(same, middle, low), np.where(same, high, middle)
        step = 1e-5 * (1 + abs(low))
        x = low + step * np.array([-2, -1, -1e-6, 1e-6, 1, 2])
        found.append(_judge(np.broadcast_to(_evaluate(formula, others | {i: x})[-1], x.shape).T))
    return max(found, default=None)


def _judge(values: Any) -> Break:
    """From three rows of values on each side. The middle two are nearly at the switch itself."""
    far_left, left, gap, right, far_right = np.diff(values, axis=0)
    size = abs(values[2]) + abs(values[3])
    # Constants were rounded to the model's type, so pieces that should meet may miss by a little.
    if np.any(abs(gap) > 2 * np.nansum([abs(left), abs(right)], 0) + 1e-6 * size):
        return Break.JUMP
    if np.any(np.isinf(gap)):
        return Break.EDGE
    bends = 4 * (abs(left - far_left) + abs(right - far_right))
    rounding = 1e-3 * (abs(left) + abs(right)) + 1e-13 * (size + 1)
    return Break.KINK if np.any(abs(right - left) > bends + rounding) else Break.BEND


@functools.lru_cache(maxsize=256)
@np.errstate(all="ignore")
def moves_ends(formula: Formula) -> Sequence[int]:
    """The inputs that carry probability past the ends of what a sampler draws.

    The sampler is a formula of uniform noise. At its least and greatest results, an input's effect
    is measured by the change of noise that would have the same effect, which is a probability.
    """
    kinds = {i: entry.kind for i, entry in enumerate(formula) if isinstance(entry, Input)}
    noises = [i for i, kind in kinds.items() if kind == "uniform"]
    if not 0 < len(noises) <= 3 or any(formula[i].varies for i in kinds):  # type: ignore[union-attr]
        return ()
    corners = np.array([*itertools.product(_NOISE, repeat=len(noises))])
    inputs = {i: column[::6] for i, column in _trials(formula).items()}
    result = lambda inputs: _evaluate(formula, inputs)[-1]
    draws = np.atleast_2d(result(inputs | dict(zip(noises, corners.T, strict=True))))
    ends = corners[np.c_[draws.argmin(1), draws.argmax(1)]]
    inputs |= {i: ends[..., j] for j, i in enumerate(noises)}
    slope = lambda i: abs(result(inputs | {i: inputs[i] + 1e-8}) - result(inputs))
    # Between the ends and the middle of the noise, the grid is too coarse to hold an extreme.
    by_noise = np.where(np.isin(ends, _NOISE[:3]).all(-1), sum(map(slope, noises)), np.inf)
    parameters = [i for i, kind in kinds.items() if kind in ("real", "positive")]
    return [i for i in parameters if np.any(slope(i) > 1e-2 * by_noise + 1e-13)]
