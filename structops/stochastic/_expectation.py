"""From a model to a function that JAX can differentiate."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, Literal, overload

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from structops._core.arrays import as_size
from structops.stochastic._checks import as_scalar
from structops.stochastic._costs import record_cost
from structops.stochastic._trace.analysis import Analysis
from structops.stochastic._trace.evaluation import Evaluation
from structops.stochastic._trace.named import Named
from structops.stochastic._trace.program import RETURNED
from structops.stochastic._trace.refusals import check_budget
from structops.stochastic._trace.smoothness.jumps import faults_of, guard_inputs, sites_to_score
from structops.stochastic._trace.smoothness.values import Fault
from structops.stochastic._trace.surrogate import Surrogate, plan
from structops.stochastic._trace.tracing import Layout, Mode, Names, Scope, Traced, trace, type_of

_Model = Callable[..., Any]
_Loss = Callable[..., Float[Array, ""]]
_LossAndAux = Callable[..., tuple[Float[Array, ""], PyTree]]


@overload
def expectation(
    fn: _Model, has_aux: Literal[False] = False, *, budget: int = ..., reports: Literal[False] = ...
) -> _Loss: ...
@overload
def expectation(
    fn: _Model, has_aux: Literal[True], *, budget: int = ..., reports: bool = ...
) -> _LossAndAux: ...
@overload
def expectation(
    fn: _Model, has_aux: bool = False, *, budget: int = ..., reports: Literal[True]
) -> _LossAndAux: ...
@overload
def expectation(
    fn: None = None,
    has_aux: Literal[False] = False,
    *,
    budget: int = ...,
    reports: Literal[False] = ...,
) -> Callable[[_Model], _Loss]: ...
@overload
def expectation(
    fn: None = None, *, has_aux: Literal[True], budget: int = ..., reports: bool = ...
) -> Callable[[_Model], _LossAndAux]: ...
@overload
def expectation(
    fn: _Model | None = None, has_aux: bool = False, *, budget: int = ..., reports: bool = ...
) -> Callable[..., PyTree]: ...
def expectation(
    fn: Callable[..., Any] | None = None,
    has_aux: bool = False,
    *,
    budget: int = 2**24,
    reports: bool = False,
) -> Callable[..., PyTree]:
    """Turn a model into an estimate of its expected total cost, with unbiased derivatives.

    The result takes `fn`'s arguments and `key=`, and works under `jit`, `vmap`, `grad` and `jvp`,
    to any order. `fn` calls `sample` and `add_cost`; a scalar that it returns is a cost too. It is
    traced as under `jit`, so a sample cannot steer Python's own `if` or `while`.

    With `has_aux`, `fn` returns `(cost or None, aux)` and the result `(loss, aux)`. Aux carries no
    gradient, and each of its arrays has a leading axis for each ancestor site with more than one
    sample, in the order of the sites. `budget` bounds the combinations of several sites' samples
    that one value may depend on.

    With `reports`, the result is `(loss, reports)`, or `(loss, (aux, reports))`. That is a dict of
    the expectation of each `report`, and of the total of the costs of each name.

    >>> import jax
    >>> from structops import stochastic as st
    >>> @st.expectation
    ... def loss(logit):
    ...     return st.sample("z", st.Bernoulli(logits=logit), st.Enumerate())
    >>> value, slope = jax.value_and_grad(loss)(0.0, key=jax.random.key(0))
    >>> float(value), float(slope)
    (0.5, 0.25)
    """
    budget = as_size(budget, "`budget`", 1)
    if fn is None:
        return functools.partial(expectation, has_aux=has_aux, budget=budget, reports=reports)
    check_function(fn)

    @functools.wraps(fn, updated=())
    def estimate(*args: Any, key: PRNGKeyArray | None = None, **kwargs: Any) -> Any:
        key = as_key(key, "An expectation")
        traced, aux, faults = trace_model(lambda: fn(*args, **kwargs), has_aux, key)
        analysis, direct = plan(traced.body, budget, reports)
        evaluation = Evaluation(analysis, key)
        outputs = evaluation.run(
            traced.body, [Named(x) for x in guard_inputs(traced.closed, faults)]
        )
        surrogate = Surrogate(traced.body, evaluation, reports)
        extras = [aux.join(_aux_arrays(outputs, traced, direct, analysis))] if has_aux else []
        extras += [surrogate.reports()] if reports else []
        loss = evaluation.checked(surrogate.loss(), jnp.isfinite, traced.closed)
        if not extras:
            return loss
        return loss, extras[0] if len(extras) == 1 else tuple(extras)

    vars(estimate).update(_model=(fn, has_aux, Mode.ESTIMATE), __signature__=signature_with_key(fn))
    return estimate


def _aux_arrays(
    outputs: list[Named], traced: Traced, direct: Analysis, analysis: Analysis
) -> list[Array]:
    """Each array with an axis for every ancestor, whether or not that was summed out."""
    arrays = []
    for x, atom in zip(outputs, traced.body.outvars, strict=True):
        check_budget(direct.axes(atom), analysis.budget)
        arrays.append(jax.lax.stop_gradient(jnp.asarray(x.spread(direct.axes(atom)).array)))
    return arrays


def check_function(fn: Any) -> None:
    if not callable(fn):
        raise TypeError(f"`fn` must be a function, got {fn!r}.")


def unwrap(model: Callable[..., Any]) -> tuple[Callable[..., Any], bool, Mode | None]:
    """The function behind an `expectation` or a `marginal`, whether it has aux, and its mode.

    Any other function is its own, and has no mode.
    """
    check_function(model)
    found = getattr(getattr(model, "__func__", model), "_model", None)
    if not isinstance(found, tuple):
        return model, False, None
    fn, has_aux, mode = found
    is_method = hasattr(model, "__func__")  # Equinox has its own type of bound method.
    return functools.partial(fn, model.__self__) if is_method else fn, has_aux, mode  # type: ignore[attr-defined]


def signature_with_key(fn: Callable[..., Any]) -> inspect.Signature:
    """`fn`'s signature and `key=`, for wrappers that check a call against it."""
    key = inspect.Parameter("key", inspect.Parameter.KEYWORD_ONLY, default=None)
    try:
        parameters = [*inspect.signature(fn).parameters.values(), key]
        return inspect.Signature(sorted(parameters, key=lambda parameter: parameter.kind))
    except ValueError:
        return inspect.signature(lambda *args, **kwargs: None)


def trace_model(
    model: Callable[[], Any],
    has_aux: bool,
    key: PRNGKeyArray,
    mode: Mode = Mode.ESTIMATE,
    budget: float = math.inf,
    all_move: bool = False,
) -> tuple[Traced, Layout, set[Fault]]:
    """The model as a body that returns the arrays of its aux, the rest of that aux, and its faults.

    If a cost jumps as the draws of some sites move, it is traced again with `Score` for those.
    """
    scope, layout = Scope(Names(), type_of(key), mode, budget), Layout(eqx.is_array)

    def run() -> list[Any]:
        cost, aux = model(), None
        if has_aux:
            if not (isinstance(cost, tuple | list) and len(cost) == 2):
                raise TypeError(
                    f"With `has_aux`, the model must return `(cost or None, aux)`, got {cost!r}."
                )
            cost, aux = cost
        if cost is not None:
            if not eqx.is_array_like(cost):
                raise TypeError(
                    f"The model must return a scalar cost or None, got a {type(cost).__name__}. "
                    "To return more, use `st.expectation(fn, has_aux=True)`."
                )
            hint = " What the model returns is a cost: sum it, or return it as aux."
            record_cost(scope, as_scalar(cost, "cost", hint), RETURNED)
        return layout.split(aux)

    while True:
        traced = trace(run, [], scope)
        faults = faults_of(traced, all_move)
        if (sites := sites_to_score(faults)) <= scope.names.scored:
            return traced, layout, faults
        scope = Scope(Names(scored=scope.names.scored | sites), type_of(key), mode, budget)


def as_key(key: Any, who: str) -> PRNGKeyArray:
    if eqx.is_array(key) and key.dtype == jnp.uint32 and key.ndim == 1:
        return jax.random.wrap_key_data(key)
    if not (eqx.is_array(key) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)) or key.shape:
        raise TypeError(f"{who} needs `key=`, one key such as `jax.random.key(0)`, got {key!r}.")
    return key


def value_and_grads(
    loss: Callable[..., Any], has_aux: bool = False
) -> Callable[..., tuple[PyTree, tuple[PyTree, PyTree]]]:
    """Gradients to train a model's parameters and its control variates side by side.

    For `loss(params, control, *args, key=key)`, the result takes the same arguments and returns
    `(value, (grads, control_grads))`. `grads` is the usual gradient for `params`. `control_grads`
    is the gradient of its squared norm, which estimates that of its variance without bias, since
    the mean of `grads` doesn't depend on a control variate, a baseline or REBAR's settings. As in
    `eqx.filter_grad`, only float arrays are differentiated. With `has_aux`, `value` is a pair.

    >>> import jax, jax.numpy as jnp
    >>> from structops import stochastic as st
    >>> @st.expectation
    ... def loss(logit, baseline):
    ...     return 0 * st.sample("z", st.Bernoulli(logits=logit), st.Score(baseline=baseline)) + 3
    >>> step = st.value_and_grads(loss)
    >>> _, (_, to_baseline) = step(jnp.array(0.0), jnp.array(1.0), key=jax.random.key(0))
    >>> float(to_baseline)  # descent raises the baseline towards the cost
    -1.0
    """

    def step(params: Any, control: Any, *args: Any, **kwargs: Any) -> Any:
        def squared_norm(control: Any) -> Any:
            differentiate = eqx.filter_value_and_grad(loss, has_aux=has_aux)
            value, grads = differentiate(params, control, *args, **kwargs)
            if not (leaves := jax.tree.leaves(grads)):
                raise TypeError(f"`params` must hold a float array, got {params!r}.")
            return sum(jnp.vdot(leaf, leaf).real for leaf in leaves), (value, grads)

        control_grads, (value, grads) = eqx.filter_grad(squared_norm, has_aux=True)(control)
        return value, (grads, control_grads)

    return step
