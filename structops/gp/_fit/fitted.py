"""What `so.gp.fit` returns: hyperparameters, predictions and a summary."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr
from jaxtyping import Array, ArrayLike, Bool, Float

from structops._core.arrays import is_traced, usual_promotion
from structops._core.derivatives import clipped_sqrt
from structops.gp._fit.parameters import numbered
from structops.gp._fit.programs import on_device, program
from structops.gp._fit.tables import Reader
from structops.gp._posterior import Posterior
from structops.gp._process import GaussianProcess
from structops.kernels._base import Combination, Product, Sum, factors_of, opened
from structops.kernels._points import at, count
from structops.linalg import Neighbors
from structops.operators._base import batch_marker

_BLOCK = 1024
_MOST_SHOWN = 36  # The summary gives only the shape of a larger array.


class Data(NamedTuple):
    """The rows that have a point and a target. A mask marks the gaps among several outputs."""

    x: Any
    y: Float[np.ndarray, "n *p"]
    graph: Neighbors | None
    mask: Bool[np.ndarray, "n p"] | None

    @staticmethod
    def of(x: Any, y: np.ndarray, graph: Neighbors | None) -> "Data":
        return Data(x, y, graph, np.isfinite(y) if np.isnan(y).any() else None)


def constant(point: Any) -> Float[Array, " 1"]:
    return jnp.ones(1)


def process(k: Any, noise: Any, data: Data, trend: Callable[..., ArrayLike]) -> GaussianProcess:
    return GaussianProcess(k, data.x, noise, mask=data.mask, graph=data.graph, trend=trend)


class Fitted(eqx.Module):
    """A Gaussian process whose hyperparameters `so.gp.fit` has chosen. Print it for a summary.

    Example:
        >>> import numpy as np, structops as so
        >>> x = np.linspace(0.0, 600.0, 60)
        >>> y = 5000 + 100 * np.sin(x / 50) + np.random.default_rng(0).normal(size=60)
        >>> print(so.gp.fit(so.kernels.RBF(), x, y))
        Gaussian process, fitted by REML to 60 observations
        log_prob ...
    """

    noise: Float[np.ndarray, "*p"]
    """The variance of the noise, or of each output's."""
    log_prob: float
    """The restricted log-likelihood, which is -1/2 of the REML criterion."""
    _kernel: Any
    _data: Data
    _trend: Callable[..., ArrayLike]
    _reader: Reader
    _missing: int
    _name: Any = eqx.field(static=True)
    _fitted: tuple[int, ...] = eqx.field(static=True)
    _is_small: bool = eqx.field(static=True)
    _token: int = eqx.field(static=True)

    __hash__ = object.__hash__  # So that `jax.jit` takes its methods, though it holds arrays.

    @property
    def kernel(self) -> Any:
        """The kernel that was given, with the values that were found, in the data's own units."""
        return jax.tree.map(_in_jax, self._kernel)

    def predict(self, new: Any) -> tuple[Any, Any]:
        """The mean and the standard deviation of the trend plus `f`, at points like those of `x`.

        This is kriging: the deviation includes the uncertainty of the trend. For that of a new
        target, add `noise` to its square. Both are NumPy's float64, with NaN for a missing point.
        Under `jit`, `vmap` or `grad` they are JAX's, and are computed in its usual float type.
        """
        points, whole = self._reader.read(new, "new")
        for got, x in zip(*map(jax.tree.leaves, (points, self._data.x)), strict=True):
            if got.shape[1:] != x.shape[1:]:
                raise ValueError(
                    f"new must have a row for each point, of shape {x.shape[1:]} as in x, but got "
                    f"shape {got.shape}."
                )
        if whole is None or is_traced(self, batch_marker()):
            posterior: Any = self._conditioned()
            return posterior.mean(points), clipped_sqrt(posterior.variance(points))
        mean, sd = np.full((2, len(whole), *self._data.y.shape[1:]), np.nan)
        if whole.any():
            mean[whole], sd[whole] = self._at(at(points, whole))[:2]
        return mean, sd

    def coefficients(self) -> tuple[Float[np.ndarray, " p"], Float[np.ndarray, "p p"]]:
        """The trend's coefficients by generalised least squares, and their covariance."""
        return self._at(at(self._data.x, slice(1)))[2]

    def _conditioned(self) -> Posterior:
        k = self._reader.positional(self.kernel)
        return process(k, self.noise, self._data, self._trend).condition(self._data.y)

    def _call(self, points: Any) -> tuple[Any, tuple[Any, ...]]:
        """The program that predicts, and its arguments. Sets of points share a few sizes."""
        size = -(-count(points) // _BLOCK) * _BLOCK
        rows = np.minimum(np.arange(size), count(points) - 1)
        like = lambda a, x: a[rows].astype(x.dtype if x.dtype.kind == "f" else a.dtype)
        k, points = self._reader.positional(self._kernel), jax.tree.map(like, points, self._data.x)
        effort = 0 if self._is_small and size <= 16 * _BLOCK else None
        arguments = k, np.asarray(self.noise), self._data, self._trend, points, self._token
        return program(_moments, effort), on_device(arguments)

    def _at(self, points: Any) -> tuple[np.ndarray, np.ndarray, Any]:
        """The mean and the standard deviation at points that have been read, and coefficients."""
        with jax.enable_x64(True), usual_promotion():
            run, arguments = self._call(points)
            mean, variance, coefficients = jax.tree.map(np.array, run(*arguments))
            if not np.isfinite([mean, variance]).all():
                _moments(*arguments)  # With its checks, it raises and names the cause.
        return mean[: count(points)], np.sqrt(variance[: count(points)]), coefficients

    def __repr__(self) -> str:
        if not isinstance(self._data.y, np.ndarray) or is_traced(self, batch_marker()):
            return eqx.tree_pformat(self)
        seen, graph = np.isfinite(self._data.y).sum(), self._data.graph
        title = f"Gaussian process, fitted by REML to {seen:,} observations"
        title += f" ({self._missing:,} more missing)" if self._missing else ""
        title += "" if graph is None else f", with {graph.indices.shape[-1]} neighbours each"
        estimate, covariance = self.coefficients()
        trend = zip(estimate, np.sqrt(np.diag(covariance)), strict=True)
        names = ["mean"] if self._trend is constant and len(estimate) == 1 else []
        names = names or [f"trend[{i}]" for i in range(len(estimate))]
        rows = [("log_prob", f"{self.log_prob:.3f}"), ("kernel", _formula(self._kernel))]
        rows += self._hyperparameters()
        rows.append(("noise", f"{_shown(self.noise)} (sd {_shown(np.sqrt(self.noise))})"))
        rows += zip(names, (_with_error(*pair) for pair in trend), strict=True)
        for field in self._reader.fields:
            name = "x" if field.name is None else str(field.name)
            if field.kind in ("dates", "durations"):
                start = np.datetime_as_string(field.start, "auto") + " UTC" * field.has_zone
                rows.append((name, f"days from {start}" if field.kind == "dates" else "days"))
            elif field.kind == "labels":
                rows.append((name, f"numbered in the order {_shown(np.array(field.labels))}"))
        return f"{title}\n{_table(rows)}"

    def _hyperparameters(self) -> Iterator[tuple[str, str]]:
        factors = zip(factors_of(self._kernel), factors_of(numbered(self._kernel)), strict=True)
        for factor, numbers in factors:
            k, own = opened(factor)[0], jax.tree.leaves(numbers)
            rows = [
                (keystr(path).lstrip("."), _shown(leaf) + ("" if i in self._fitted else " (fixed)"))
                for (path, leaf), i in zip(jax.tree.leaves_with_path(k), own, strict=True)
                if isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f"
            ]
            if rows:
                yield f"  {_formula(k)}", _table(rows)


def _table(rows: list[tuple[str, str]]) -> str:
    width = max(len(name) for name, _ in rows) + 2
    indented = lambda text: text.replace("\n", "\n" + " " * width)
    return "\n".join(name.ljust(width) + indented(text) for name, text in rows)


def _moments(k: Any, noise: Any, data: Data, trend: Any, points: Any, token: int) -> Any:
    posterior = process(k, noise, data, trend).condition(data.y)
    return posterior.mean(points), posterior.variance(points), posterior.coefficients()


def _in_jax(leaf: Any) -> Any:
    """A float leaf in JAX's usual type, unless it is out of that type's range."""
    if not isinstance(leaf, np.ndarray) or leaf.dtype.kind != "f":
        return leaf
    limits, sizes = jnp.finfo(jnp.result_type(float)), abs(leaf)
    fits = sizes.max(initial=0) < limits.max and not 0 < sizes.max(initial=0) < limits.tiny
    return jax.device_put(leaf) if fits else leaf


def _formula(k: Any) -> str:
    if isinstance(k, Combination):
        is_product = isinstance(k, Product)
        each = [
            f"({_formula(part)})" if is_product and isinstance(part, Sum) else _formula(part)
            for part in (k.left, k.right)
        ]
        return (" * " if is_product else " + ").join(each)
    k, where = opened(k)
    k = k.func if isinstance(k, functools.partial) else k
    steps = (f".on({list(step) if isinstance(step, tuple) else step!r})" for step in where[::-1])
    return getattr(k, "__name__", type(k).__name__) + "".join(steps)


def _shown(value: Any) -> str:
    if np.size(value) > _MOST_SHOWN:
        return f"an array of shape {np.shape(value)}"
    return np.array2string(np.asarray(value), formatter={"float": "{:.5g}".format})


def _with_error(estimate: float, error: float) -> str:
    """An estimate, to the second digit of its standard error."""
    digits = np.clip(np.log10(abs(estimate) / error + 1) + 2.5, 3, 15) if error > 0 else 6
    return f"{estimate:.{int(digits)}g} ± {error:.3g}"
