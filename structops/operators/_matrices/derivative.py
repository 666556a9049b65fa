"""The Jacobian, the Hessian and the Gauss-Newton matrix of a function of a pytree.

Each holds only the point and the arrays of its functions. A product first linearises, which runs
the function and keeps its intermediate values, and then applies linear maps. An iteration calls
`linearized` beforehand, so that its steps do only the second.
"""

import abc
import math
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from structops._core.arrays import full_precision, result_dtype, stored_bytes
from structops._core.chunks import by_columns
from structops._core.tracing.closure import Hoisted, hoist
from structops._core.tracing.jaxprs import equations_within
from structops.operators._base import Operator, Symmetry, from_fields
from structops.operators._matrices.function import Function
from structops.operators._trees import Flat

_CHUNK_ENTRIES = 2**25  # The intermediate values of the columns that go through a function at once.

_Tree = TypeVar("_Tree")


class _Linear(eqx.Module):
    """The derivative of a function of a vector, at one point."""

    apply: Any  # A pytree, whose leaves are the function's intermediate values.
    is_pullback: bool = eqx.field(static=True)
    argument: jax.ShapeDtypeStruct = eqx.field(static=True)
    result: jax.ShapeDtypeStruct = eqx.field(static=True)

    @staticmethod
    def of(fn: Callable[[Array], Array], x: Array, function: Hoisted) -> tuple[Array, "_Linear"]:
        """`fn(x)` and its derivative. If it calls a `function` with a `custom_vjp`, in reverse."""
        reverse = function.program.has_vjp_rule
        y, apply = (jax.vjp if reverse else jax.linearize)(fn, x)
        return y, _Linear(apply, reverse, *(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in (x, y)))

    def forward(self, v: Float[Array, " n"]) -> Float[Array, " m"]:
        v = v.astype(self.argument.dtype)
        if not self.is_pullback:
            return self.apply(v)
        return jax.vjp(self.backward, jnp.zeros(self.result.shape, self.result.dtype))[1](v)[0]

    def backward(self, u: Float[Array, " m"]) -> Float[Array, " n"]:
        pullback = (
            self.apply if self.is_pullback else jax.linear_transpose(self.apply, self.argument)
        )
        return pullback(u.astype(self.result.dtype))[0]

    def symmetric(self, v: Float[Array, " n"]) -> Float[Array, " n"]:
        """Either of those, where they are equal."""
        return self.backward(v) if self.is_pullback else self.forward(v)


class Derivative(Function):
    """A matrix of derivatives of `_function` at `_point`. A subclass says which."""

    _point: Flat
    _maps: tuple[_Linear, ...] | None  # Only within an iteration, and so in no file.

    def __init__(self, f: Callable[[Any], Any], x: Any) -> None:
        point = Flat.of(x, "x")
        if not point.size:
            raise ValueError(
                f"x must hold float arrays, but this {type(x).__name__} has none. Python numbers "
                "and integer arrays stay fixed, so pass jnp.asarray(value, float) to vary one."
            )
        self._point, self._maps = jax.tree.map(jnp.asarray, point), None
        self._function = _hoisted(f, "f", self._point)
        self._dtype = result_dtype(*(a for a in point.floats if a.size))
        self._shape = point.size, point.size

    @abc.abstractmethod
    def _linearize(self) -> tuple[_Linear, ...]: ...

    @property
    def _functions(self) -> list[Hoisted]:
        return [self._function]

    @full_precision
    def _linearized(self) -> "Derivative":
        if self._maps is not None:
            return self
        return from_fields(type(self), vars(self) | {"_maps": self._linearize()})

    @full_precision
    def _each_column(self, fn: Callable[..., Array], x: Float[Array, "n k"]) -> Float[Array, "m k"]:
        """`fn(column, *maps)`, for as many columns at a time as take a bounded memory."""
        maps: Any = self._linearized()._maps
        one = lambda column: fn(column, *maps).astype(x.dtype)
        if x.shape[1] == 1:
            return one(x[:, 0])[:, None]
        # A loop's equations show the values of one step, and the maps keep those of all steps.
        width = max(sum(map(_values_in, self._functions)), stored_bytes(maps) // x.dtype.itemsize)
        some = jax.checkpoint(lambda columns: jax.vmap(one)(columns.T).T, prevent_cse=False)
        return by_columns(some, x, max(_CHUNK_ENTRIES // (width + sum(self._shape)), 1))


class Jacobian(Derivative):
    """See `jacobian`."""

    def __init__(self, f: Callable[[Any], Any], x: Any) -> None:
        super().__init__(f, x)
        self._shape = _outputs(self._function).size, self._point.size

    def _linearize(self) -> tuple[_Linear, ...]:
        return (_first(self._function, self._point)[1],)

    def _matmul(self, x: Float[Array, "n k"]) -> Float[Array, "m k"]:
        return self._each_column(lambda v, j: j.forward(v), x)

    def _rmatmul(self, x: Float[Array, "m k"]) -> Float[Array, "n k"]:
        return self._each_column(lambda u, j: j.backward(u), x)


class Hessian(Derivative):
    """See `hessian`."""

    def __init__(self, f: Callable[[Any], Any], x: Any) -> None:
        super().__init__(f, x)
        _check_scalar(self._function, "f")
        self._symmetry = Symmetry.SYMMETRIC

    def _linearize(self) -> tuple[_Linear, ...]:
        return (_second(self._function, self._point),)

    def _matmul(self, x: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return self._each_column(lambda v, h: h.symmetric(v), x)

    _rmatmul = _matmul

    def _transpose(self) -> Operator:
        return self


class GaussNewton(Derivative):
    """See `gauss_newton`."""

    _loss: Hoisted

    def __init__(self, f: Callable[[Any], Any], loss: Callable[[Any], Any], x: Any) -> None:
        super().__init__(f, x)
        self._loss = _hoisted(loss, "loss", _outputs(self._function))
        _check_scalar(self._loss, "loss")
        self._symmetry = Symmetry.PSD

    @property
    def _functions(self) -> list[Hoisted]:
        return [self._function, self._loss]

    def _linearize(self) -> tuple[_Linear, ...]:
        y, jacobian = _first(self._function, self._point)
        return jacobian, _second(self._loss, y)

    def _matmul(self, x: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return self._each_column(lambda v, j, h: j.backward(h.symmetric(j.forward(v))), x)

    _rmatmul = _matmul

    def _transpose(self) -> Operator:
        return self


def _first(function: Hoisted, x: Flat) -> tuple[Flat, _Linear]:
    """The result of `function` at `x`, and its Jacobian there."""
    y, found = _Linear.of(lambda v: function(x.holding(v)).vector(), x.vector(), function)
    like = _outputs(function)
    # Only the floats have a derivative. XLA shares this call's work with the first.
    others = function(x).others if like.others else ()
    floats = tuple(jnp.zeros(a.shape, a.dtype) for a in like.floats)
    return Flat(floats, others, like.structure, like.places).holding(y), found


def _second(function: Hoisted, x: Flat) -> _Linear:
    gradient = jax.grad(lambda v: function(x.holding(v)).tree())
    return _Linear.of(gradient, x.vector(), function)[1]


class _OnFlat(eqx.Module):
    """A function between pytrees, as one between their `Flat` forms, whose leaves are arrays."""

    fn: Callable[[Any], Any]
    name: str = eqx.field(static=True)

    @property
    def __name__(self) -> str:
        return getattr(self.fn, "__name__", self.name)

    def __call__(self, x: Flat) -> Flat:
        return Flat.of(self.fn(x.tree()), f"The result of {self.name}")


def _hoisted(fn: Any, name: str, argument: Flat) -> Hoisted:
    if not callable(fn):
        raise TypeError(f"{name} must be a function, but got {type(fn).__name__}.")
    return hoist(_OnFlat(fn, name), argument)


def _outputs(function: Hoisted) -> Flat:
    if not function.result.floats:
        raise TypeError(f"f must return float arrays, but returned {_described(function)}.")
    return function.result


def _check_scalar(function: Hoisted, name: str) -> None:
    result = function.result
    if result.shapes != [()] or not jax.tree_util.treedef_is_leaf(result.structure):
        raise ValueError(
            f"{name} must return a scalar float, but returned {_described(function)}. Sum or "
            "average it, and leave out any auxiliary result."
        )


def _described(function: Hoisted) -> Any:
    text = lambda a: f"{a.dtype} of shape {a.shape}"
    return jax.tree.map(text, function.result).tree()


def _values_in(function: Hoisted) -> int:
    """How many numbers `function` computes on its way."""
    variables = (v for eqn in equations_within(function.program.jaxpr) for v in eqn.outvars)
    return sum(math.prod(getattr(variable.aval, "shape", ())) for variable in variables)


def _is_derivative(part: Any) -> bool:
    return isinstance(part, Derivative)


def has_derivative(op: Operator) -> bool:
    """Whether each column of `op` costs a pass through a user's function and its derivative."""
    return any(map(_is_derivative, jax.tree.leaves(op, is_leaf=_is_derivative)))


def linearized(tree: _Tree) -> _Tree:
    """`tree`, whose matrices of derivatives have done the work that all their products share."""

    def prepare(part: Any) -> Any:
        if not _is_derivative(part) or part._maps is not None:
            return part
        fn = Derivative._linearized
        for _ in part._mapped_shape:
            fn = jax.vmap(fn)
        return fn(part)

    return jax.tree.map(prepare, tree, is_leaf=_is_derivative) if has_derivative(tree) else tree  # type: ignore[arg-type]


def jacobian(f: Callable[[Any], Any], x: Any) -> Operator:
    """The Jacobian `J[i, j] = ∂f(x)[i] / ∂x[j]`, as an operator that is never formed.

    `x` and `f(x)` are any pytrees, such as dicts or equinox modules. Their float arrays are read
    as vectors, in the order of `jax.flatten_util.ravel_pytree`, and all other leaves stay fixed.
    The operator's leaves are the arrays of `x` and those that `f` holds or closes over, so
    gradients reach them all.

    Example:
        >>> import jax.numpy as jnp, structops as so
        >>> x = {"a": jnp.array([1.0, 2.0]), "b": jnp.array(3.0)}
        >>> print(so.jacobian(lambda p: p["a"] * p["b"], x).to_dense())
        [[3. 0. 1.]
         [0. 3. 2.]]
    """
    return Jacobian(f, x)


def hessian(f: Callable[[Any], Float[Array, ""]], x: Any) -> Operator:
    """The symmetric matrix `H[i, j] = ∂²f(x) / ∂x[i] ∂x[j]` of a scalar function.

    A product differentiates the gradient along a vector, as in Pearlmutter (1994), "Fast exact
    multiplication by the Hessian". `x` is any pytree, as in `jacobian`. Wrap the result in
    `so.psd` where `f` is convex.

    Example:
        >>> import jax, jax.numpy as jnp, structops as so
        >>> f = lambda p: jnp.sum(p["w"] ** 4) + p["b"] ** 2
        >>> x = {"w": jnp.array([3.0, 6.0]), "b": jnp.array(5.0)}
        >>> step = so.solve(so.hessian(f, x), jax.grad(f)(x))
        >>> print(step["w"].round(3), step["b"].round(3))
        [1. 2.] 5.0
    """
    return Hessian(f, x)


def gauss_newton(
    f: Callable[[Any], Any], loss: Callable[[Any], Float[Array, ""]], x: Any
) -> Operator:
    """`Jᵀ H J`, where `J` is the Jacobian of `f` at `x`, and `H` the Hessian of `loss` at `f(x)`.

    This is the Hessian of `loss(f(x))` without the curvature of `f`, from Schraudolph (2002), "Fast
    curvature matrix-vector products for second-order gradient descent". It is presumed PSD, which
    it is for a convex `loss`. `x` and `f(x)` are any pytrees, as in `jacobian`.

    Example:
        >>> import jax.numpy as jnp, structops as so
        >>> t = jnp.array([1.0, 2.0])
        >>> line = lambda p: p["offset"] + p["slope"] * t
        >>> x = {"offset": jnp.array(0.0), "slope": jnp.array(0.0)}
        >>> print(so.gauss_newton(line, lambda y: jnp.sum((y - 1) ** 2) / 2, x).to_dense())
        [[2. 3.]
         [3. 5.]]
    """
    return GaussNewton(f, loss, x)
