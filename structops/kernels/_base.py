"""What the built-in kernels share: their hyperparameters' checks, sums, products and `on`."""

import abc
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from structops._core.arrays import as_float, promoted, usual_promotion
from structops._core.flax import is_variable, register_with_flax, unboxed
from structops._core.narrowing import check_narrowing, is_table, to_numpy
from structops.kernels._choice import Step, as_step, choose, numbered

# Whatever reads a kernel recurses, so a deeper sum or product is balanced, or at last refused.
_UNBALANCED, _MAX_DEPTH = 32, 64


def hyperparameter(name: str, value: Any) -> Array:
    """`value` as a float array, weakly typed unless it came with a float type of its own.

    A Flax variable stays one, so that the module that holds the kernel can train it.
    """
    if is_variable(value):
        hyperparameter(name, unboxed(value))
        return value
    if isinstance(value, int | float):
        return jnp.asarray(float(value))
    if isinstance(value, list | tuple) and value:
        return jnp.stack([hyperparameter(name, unboxed(item)) for item in value])
    if is_table(value) or isinstance(value, np.ndarray):
        value = to_numpy(value)
    if not eqx.is_array(value) or np.dtype(value.dtype).kind not in "fiuV":
        raise TypeError(f"{name} must be a real number or array, but got {value!r}.")
    return as_float(value, name)


def _from_second(x: Any, y: Any) -> tuple[Any, Any]:
    """Two points as `x - y` and 0, if they are on the host, where that keeps more digits."""
    on_host = all(isinstance(p, int | float | np.ndarray | np.generic) for p in (x, y))
    wide = on_host and all(np.asarray(p).dtype in (np.float64, np.int64) for p in (x, y))
    if not wide or np.shape(x) != np.shape(y):
        return x, y
    with np.errstate(invalid="ignore"):
        return x - y, np.zeros_like(y) if isinstance(y, np.ndarray) else type(y)(0)


class Covariance(eqx.Module):
    """A kernel that combines with others by `+` and `*`."""

    __array_ufunc__: ClassVar[None] = None  # So that `np.float32(2) * k` reaches `__rmul__`.

    def __check_init__(self) -> None:
        register_with_flax(type(self))

    @abc.abstractmethod
    def __call__(self, x: ArrayLike, y: ArrayLike) -> Float[Array, ""]:
        """The covariance of two points, each a scalar or a vector."""

    def on(self, where: Any) -> "Covariance":
        """This kernel on a part of each point: `k.on("t")(a, b)` is `k(a["t"], b["t"])`.

        `where` names a field of a dict or a column of a DataFrame, or is the index of a feature. A
        list of those gives a vector.

        >>> import numpy as np
        >>> from structops.kernels import RBF, Linear
        >>> k = RBF().on([0, 2]) + Linear().on(1)
        >>> float(k(np.array([5.0, 2.0, 7.0]), np.array([5.0, 3.0, 7.0])))
        7.0
        """
        return _on(self, as_step(where))

    def __add__(self, other: Any) -> "Covariance":
        return _combine(Sum, self, other)

    def __radd__(self, other: Any) -> "Covariance":
        return _combine(Sum, other, self)

    def __mul__(self, other: Any) -> "Covariance":
        return _combine(Product, self, other)

    def __rmul__(self, other: Any) -> "Covariance":
        return _combine(Product, other, self)


class Formula(Covariance):
    """A symmetric kernel whose fields are its hyperparameters."""

    _per_feature: ClassVar[tuple[str, ...]] = ()  # The fields that may have shape (d,).
    _is_stationary: ClassVar[bool] = False  # Whether it reads only the difference of its points.

    def _finest(self) -> Any:
        """A distance over which the correlation changes by at most about 1, from NumPy's leaves.

        It is `None` if there is no telling.
        """
        return np.inf

    def _prepared(self, x: Any, y: Any) -> Any:
        """This kernel with arrays for leaves, checked against the types of two points."""
        k = unboxed(self)
        if not all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(k)):
            k = jax.tree.map(lambda leaf: hyperparameter("A hyperparameter", leaf), k)
        k._check_points(x, y)
        return k

    def _faults(self, points: Array, used: Any) -> Iterator[tuple[Any, str]]:
        """What only values can show to be wrong: whether it is so, and the message.

        `points` has the shape `(..., n, d)`, and those that are not `used` may hold anything.
        """
        return iter(())

    @abc.abstractmethod
    def _pair(self, x: Float[Array, " d"], y: Float[Array, " d"]) -> Float[Array, ""]:
        """The formula, for points and hyperparameters of one float type."""

    def _features(self, points: Float[Array, "d n"]) -> Float[Array, "f n"]:
        """What `_tile` needs of each point."""
        return points

    @abc.abstractmethod
    def _tile(self, x: Float[Array, "f r"], y: Float[Array, "f c"], exact: bool) -> Array:
        """The formula for all pairs. Unless `exact`, it may trade a few digits for speed."""

    def __call__(self, x: ArrayLike, y: ArrayLike) -> Float[Array, ""]:
        if isinstance(x, Mapping) or isinstance(y, Mapping):
            self._check_points(x, y)  # Only a constant passes, and it reads neither point.
            x = y = False
        x, y = (to_numpy(p) if is_table(p) or isinstance(p, np.ndarray) else p for p in (x, y))
        if self._is_stationary:
            x, y = _from_second(x, y)
        for name, point in (("x", x), ("y", y)):
            if isinstance(point, np.ndarray | np.generic) and point.dtype.kind in "iu":
                check_narrowing(np.asarray(point), name)
        x, y = jnp.asarray(x), jnp.asarray(y)
        self._check_points(x, y)
        dtype = self._dtype(x, y)
        return self._astype(dtype)._pair(x.astype(dtype).ravel(), y.astype(dtype).ravel())

    def __check_init__(self) -> None:
        self._check_shapes(None)

    def _dtype(self, x: Any, y: Any) -> np.dtype:
        return promoted(x.dtype, y.dtype, *jax.tree.leaves(self), float)

    def _astype(self, dtype: np.dtype) -> Any:
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), unboxed(self))

    def _check_points(self, x: Any, y: Any) -> None:
        name = type(self).__name__
        for point in (x, y):
            if isinstance(point, Mapping):
                key = next(iter(point), "t")
                raise TypeError(
                    f"{name} takes arrays, but got a dict with the fields {list(point)}. Choose "
                    f"one by k.on({key!r}), which is lambda a, b: k(a[{key!r}], b[{key!r}])."
                )
        if x.ndim > 1 or y.ndim > 1 or x.size != y.size:
            raise ValueError(
                f"{name} takes two points of one shape, () or (d,), but got {x.shape} and "
                f"{y.shape}. For a matrix of many points, use so.Kernel(k, x, y)."
            )
        if any(jnp.issubdtype(point.dtype, jnp.complexfloating) for point in (x, y)):
            raise TypeError(f"{name} takes real points, but got {x.dtype} and {y.dtype}.")
        self._check_shapes(x.size)

    def _check_one_feature(self, features: int | None) -> None:
        if features not in (None, 1):
            raise ValueError(
                f"{type(self).__name__} takes points of one feature, but got {features}. For one "
                "feature of several, use k.on(0)."
            )

    def _check_shapes(self, features: int | None) -> None:
        for field in dataclasses.fields(self):
            if field.metadata.get("static"):
                continue
            shape = jnp.shape(unboxed(getattr(self, field.name)))
            vector = field.name in self._per_feature
            if shape == () or (vector and len(shape) == 1 and features in (None, shape[0])):
                continue
            expected = f"() or ({features or 'd'},), one for each feature" if vector else "()"
            raise ValueError(
                f"{type(self).__name__}'s {field.name} must have shape {expected}, but got "
                f"{shape}. A kernel is never itself a batch: for many values, build the operator "
                "under jax.vmap."
            )


class Constant(Formula):
    """The kernel `k(x, y) = variance`: an unknown offset that all points share.

    >>> from structops.kernels import Constant
    >>> float(Constant(2.0)(0.0, 5.0))
    2.0
    """

    variance: Float[Array, ""]

    _is_stationary: ClassVar[bool] = True

    def __init__(self, variance: ArrayLike = 1.0) -> None:
        self.variance = hyperparameter("variance", variance)

    def _check_points(self, x: Any, y: Any) -> None:
        # A constant may scale a kernel of any two points, so their shapes are not compared.
        self._check_shapes(None)

    def _pair(self, x: Float[Array, " d"], y: Float[Array, " d"]) -> Float[Array, ""]:
        return self.variance

    def _tile(self, x: Float[Array, "f r"], y: Float[Array, "f c"], exact: bool) -> Array:
        return self.variance


class Combination(Covariance):
    """Two kernels, joined entry by entry."""

    left: Callable[..., Any]
    right: Callable[..., Any]

    @staticmethod
    @abc.abstractmethod
    def _join(left: Array, right: Array) -> Array: ...

    def __call__(self, x: ArrayLike, y: ArrayLike) -> Float[Array, ""]:
        left, right = self.left(x, y), self.right(x, y)
        with usual_promotion():
            return self._join(left, right)


class Sum(Combination):
    """`left + right`."""

    @staticmethod
    def _join(left: Array, right: Array) -> Array:
        return left + right


class Product(Combination):
    """`left * right`."""

    @staticmethod
    def _join(left: Array, right: Array) -> Array:
        return left * right


class On(Covariance):
    """One kernel, not a sum or a product, on what the steps of `where` choose from each point."""

    kernel: Any
    where: tuple[Step, ...] = eqx.field(static=True)

    def __call__(self, x: Any, y: Any) -> Float[Array, ""]:
        return self.kernel(choose(x, self.where), choose(y, self.where))

    def _prepared(self, x: Any, y: Any) -> "On":
        def chosen(point: Any) -> jax.ShapeDtypeStruct:
            numbers = numbered(point)
            found = choose(numbers, self.where)
            if isinstance(found, Mapping):
                self.kernel._check_points(found, found)
            fields = zip(jax.tree.leaves(point), jax.tree.leaves(numbers), strict=True)
            types = [field.dtype for field, own in fields if np.isin(own, found).any()]
            return jax.ShapeDtypeStruct(np.shape(found), promoted(*types, bool))

        return On(self.kernel._prepared(chosen(x), chosen(y)), self.where)


def _on(k: Any, step: Step) -> Any:
    if isinstance(k, Combination):
        return type(k)(_on(k.left, step), _on(k.right, step))
    if isinstance(k, On):
        return On(k.kernel, (step, *k.where))
    return k if type(k) is Constant else On(k, (step,))


def opened(k: Any) -> tuple[Any, tuple[Step, ...]]:
    """A kernel without its `on`, and the steps of that."""
    return (k.kernel, k.where) if isinstance(k, On) else (k, ())


def is_formula(k: Any) -> bool:
    """Whether `k` is a built-in formula, on the whole of each point or on a part."""
    k = opened(k)[0]
    return isinstance(k, Formula) and type(k).__call__ is Formula.__call__


def factors_of(k: Any) -> list[Any]:
    """All that the sums and products in `k` join."""
    return factors_of(k.left) + factors_of(k.right) if isinstance(k, Combination) else [k]


def _combine(kind: type[Combination], *operands: Any) -> Any:
    kernels = []
    for operand in operands:
        if callable(operand) and not is_variable(operand):
            # A bare function would be a leaf, which `jax.jit` and `jax.grad` refuse.
            bare = jax.tree_util.all_leaves([operand])
            kernels.append(jax.tree_util.Partial(operand) if bare else operand)
        elif not eqx.is_array_like(unboxed(operand)):
            return NotImplemented
        elif jnp.ndim(unboxed(operand)) != 0:
            raise ValueError(
                "A kernel combines with a scalar or with a function of two points, but got an "
                f"array of shape {jnp.shape(operand)}."
            )
        else:
            kernels.append(Constant(operand))
    joined = kind(*kernels)
    if _depth(joined) > _UNBALANCED:
        joined = _balanced(kind, _operands(kind, joined))
    if _depth(joined) > _MAX_DEPTH:
        raise ValueError(
            f"Sums and products of kernels may alternate {_MAX_DEPTH} deep, but this one goes "
            "deeper. Multiply it out, or write it as a function with a loop."
        )
    return joined


def _depth(k: Any) -> int:
    return 1 + max(_depth(k.left), _depth(k.right)) if isinstance(k, Combination) else 0


def _operands(kind: type[Combination], k: Any) -> list[Any]:
    return _operands(kind, k.left) + _operands(kind, k.right) if isinstance(k, kind) else [k]


def _balanced(kind: type[Combination], operands: list[Any]) -> Any:
    """A shallow tree of the operands, whose leaves keep their order."""
    if not (half := len(operands) // 2):
        return operands[0]
    return kind(_balanced(kind, operands[:half]), _balanced(kind, operands[half:]))
