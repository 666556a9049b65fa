"""Rules for users' own operators."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jaxtyping import Array

from structops._core.tracing.jaxprs import without_side_work
from structops.linalg._api.factorization import Factorization
from structops.linalg._protocol.factor import Factor
from structops.linalg._protocol.plan import REGISTERED, Plan, Rule, of_type
from structops.linalg._protocol.view import View
from structops.linalg._structures.registered import CustomFactor, VerifiedFactor, agreement
from structops.operators._base import Operator, at_least, symmetry

RuleT = TypeVar("RuleT", bound=Callable[..., Any])


def register(kind: type[Operator]) -> Callable[[RuleT], RuleT]:
    """Decorate a function that gives an `Operator` subclass its factorisation rule.

    The rule gets one square matrix, wherever that is nested, if the caller chose no `solver`. It
    also gets those of `key` and `throw` that it has as keywords. It returns one of:

    - an equal operator of built-in structure;
    - the result of `so.factorize` on such an operator;
    - an `eqx.Module` with `solve(b)`, for `b` of shape `(n, k)`, and `logdet()`, which are
      differentiated as they are written;
    - `None`, to use the general methods.

    The first two also serve when a diagonal or a low-rank term is added, and for `sqrt`, `cholesky`
    and `eigh`. The third also serves when a low-rank term is added. What the rule returns is
    checked against the operator's own products, and fails like any method if it is wrong.

    Example:
        >>> import jax, jax.numpy as jnp, structops as so
        >>> class Exchangeable(so.Operator):  # The identity, plus `c` everywhere.
        ...     c: jax.Array
        ...     matrix_shape, dtype = (100_000, 100_000), jnp.float32
        ...     def _matmul(self, x):
        ...         return x + self.c * x.sum(0)
        >>> @so.linalg.register(Exchangeable)
        ... def _(op):
        ...     return (op.c * so.LowRank(jnp.ones((len(op), 1)))).add_diagonal(1.0)
        >>> print(round(float(so.logdet(Exchangeable(jnp.array(1.0)))), 2))
        11.51
    """
    if not (isinstance(kind, type) and issubclass(kind, Operator)):
        raise TypeError(f"register takes a subclass of so.Operator, but got {kind!r}.")

    def decorate(fn: RuleT) -> RuleT:
        parameters = inspect.signature(fn).parameters
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        names = [name for name in ("key", "throw") if takes_all or name in parameters]

        def ask(op: Operator, plan: Plan) -> Any:
            if plan.solver is not None:
                return None
            return _checked(fn(op, **{name: getattr(plan, name) for name in names}), op)

        factor, equal = functools.partial(_factor, ask), functools.partial(_equal, ask)
        REGISTERED[kind] = Rule(of_type(kind), factor, equal=equal)
        return fn

    return decorate


def _checked(found: Any, op: Operator) -> Any:
    name, equal = f"The rule for {type(op).__name__}", _operator_of(found)
    if equal is not None and equal.shape != op.shape:
        raise ValueError(f"{name} must keep the shape {op.shape}, but returned {equal.shape}.")
    if (
        found is not None
        and equal is None
        and not all(hasattr(found, m) for m in ("solve", "logdet"))
    ):
        raise TypeError(
            f"{name} must return an operator, a factorisation, or a module with solve and logdet, "
            f"but returned {type(found).__name__}."
        )
    return found


def _operator_of(found: Any) -> Operator | None:
    found = found._op if isinstance(found, Factorization) else found
    return found if isinstance(found, Operator) else None


def _factor(ask: Callable[..., Any], view: View, plan: Plan) -> Factor | None:
    op, found = view.op, ask(view.op, plan) if view.is_bare else None
    if (equal := _operator_of(found)) is None:
        return None if found is None else CustomFactor(len(op), found, op)
    if isinstance(found, Factorization) and found._dtype == plan.dtype:
        factor: Any = found._factor
    else:
        factor = plan.factor(at_least(equal, symmetry(op)))
    return VerifiedFactor(len(op), factor, agreement(op, equal, plan.dtype))


def _equal(ask: Callable[..., Any], op: Operator, plan: Plan) -> tuple[Operator, Array] | None:
    # A rule that factorises the term alone may fail there, though the whole is regular.
    equal = without_side_work(lambda: _operator_of(ask(op, plan)))
    # A rule may factorise its own operator by a solver of its choice, which says nothing new.
    is_own = lambda x: isinstance(x, type(op)) and x.matrix_shape == op.matrix_shape
    if equal is None or any(map(is_own, jax.tree.leaves(equal, is_leaf=is_own))):
        return None
    return equal, agreement(op, equal, plan.dtype)
