"""Replacing some equations of a program, also inside its `jit`, loops and branches."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, jaxprs_in_params

from structops._core.tracing import jaxprs

CALLS = {"jit", "pjit", "closed_call", "remat2", "checkpoint"}
_CONTROL_FLOW = {*CALLS, "cond", "scan", "while"}
_JAX = os.path.dirname(jax.__file__) + os.sep
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_NUMERICAL = (
    *(os.path.join(_JAX, "_src", "scipy", name) for name in ("linalg", "special", "sparse")),
    *(os.path.join(_JAX, "_src", name, "linalg") for name in ("lax", "numpy")),
    *(_PACKAGE + name for name in ("_core", "gp", "interop", "kernels", "linalg", "operators")),
)
NUMPYRO = os.path.join("numpyro", "distributions", "")
_SAFE_NORMS = os.path.join("optax", "_src", "numerics.py")
_SAMPLERS = ("sample", "_unchecked_sample", "_invert_cdf", "_categorical")
_DENSITIES = tuple(
    os.path.join(_PACKAGE, "stochastic", *path.split("/"))
    for path in ("_checks", "_distributions", "_trace/summing")
)


def bind_in_context(eqn: JaxprEqn, args: Sequence[Any]) -> list[Any]:
    """Apply an equation under the settings of its trace, so that errors name the model's line."""
    with source_info_util.user_context(eqn.source_info.traceback), eqn.ctx.manager:
        return jaxprs.bind(eqn, args)


def is_numerical(eqn: JaxprEqn) -> bool:
    """Whether `eqn` belongs to a numerical routine of JAX's or ours, and not to the model.

    Such a routine branches to pivot, to converge or to check, and computes a smooth function.
    """
    inner = [jaxpr.debug_info.func_src_info or "" for jaxpr in jaxprs_in_params(eqn.params)]
    if any(source.partition(" at ")[2].startswith(_NUMERICAL) for source in inner):
        return True
    path, function = author_of(eqn)
    function = function.rpartition(".")[2]
    is_helper = NUMPYRO in path and function != "log_prob" and not path.endswith("constraints.py")
    is_helper |= path.startswith(_DENSITIES) or path.endswith(_SAFE_NORMS)
    return (is_helper and function not in _SAMPLERS and not inner) or path.startswith(_NUMERICAL)


def author_of(eqn: JaxprEqn) -> tuple[str, str]:
    """The file and the function that wrote `eqn`, passing over JAX's basic operations."""
    traceback: Any = eqn.source_info.traceback
    for code in traceback.raw_frames()[0] if traceback else ():
        if code.co_filename.startswith(_NUMERICAL) or not code.co_filename.startswith(_JAX):
            return code.co_filename, code.co_qualname
    return "", ""


def scan_sizes(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's inputs are closed over, and how many are carried."""
    if "ft_in" in params:
        num_closed, num_carry, _ = map(len, params["ft_in"].unpack())
        return num_closed, num_carry
    return params["num_consts"], params["num_carry"]


def is_models_own(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is a call, loop or branch around more of the model's equations."""
    return eqn.primitive.name in _CONTROL_FLOW and not is_numerical(eqn)


class Rewrite(NamedTuple):
    """Computes `replace(eqn, args, extra)` in place of each equation that is `wanted`."""

    wanted: Callable[[JaxprEqn], bool]
    replace: Callable[[JaxprEqn, Sequence[Any], Any], Sequence[Any]]
    enters: Callable[[JaxprEqn], bool] = lambda eqn: True
    """Whether to look into the programs of an equation."""
    axis_env: Sequence[tuple[str, int]] = ()
    """The named axes that a derivative rule may use."""

    def applies(self, eqn: JaxprEqn) -> bool:
        inner = [e for jaxpr in jaxprs_in_params(eqn.params) for e in jaxpr.eqns]
        return self.wanted(eqn) or bool(
            inner and self.enters(eqn) and any(map(self.applies, inner))
        )

    def run(self, program: Any, extra: Any, *args: Any) -> list[Any]:
        """The results of a jaxpr, open or closed."""
        jaxpr, consts = getattr(program, "jaxpr", program), getattr(program, "consts", ())
        inputs = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
        values = jaxprs.run_equations(jaxpr.eqns, inputs, functools.partial(self.bind, extra=extra))
        return [jaxprs.read(values, atom) for atom in jaxpr.outvars]

    def bind(self, eqn: JaxprEqn, args: Sequence[Any], extra: Any = None) -> Sequence[Any]:
        if not self.applies(eqn):
            return bind_in_context(eqn, args)
        with eqn.ctx.manager:
            return (self.replace if self.wanted(eqn) else self._enter)(eqn, args, extra)

    def _enter(self, eqn: JaxprEqn, args: Sequence[Any], extra: Any) -> Sequence[Any]:
        name, params = eqn.primitive.name, eqn.params
        of = lambda program, *closed: functools.partial(self.run, program, extra, *closed)
        if name in ("remat2", "checkpoint"):
            return jax.checkpoint(of(params["jaxpr"]), policy=params["policy"])(*args)
        if name in CALLS:
            return of(params.get("jaxpr", params.get("call_jaxpr")))(*args)
        if name == "cond":
            return jax.lax.switch(args[0], [*map(of, params["branches"])], *args[1:])
        if name == "while":
            i, j = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            test, body = of(params["cond_jaxpr"], *args[:i]), of(params["body_jaxpr"], *args[i:j])
            return jax.lax.while_loop(lambda x: test(*x)[0], lambda x: body(*x), [*args[j:]])
        if name == "scan":
            i, n = scan_sizes(params)

            def step(carry: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
                outputs = of(params["jaxpr"], *args[:i])(*carry, *xs)
                return outputs[:n], outputs[n:]

            options = {option: params[option] for option in ("length", "reverse", "unroll")}
            carry, ys = jax.lax.scan(step, [*args[i : i + n]], [*args[i + n :]], **options)
            return [*carry, *ys]
        if name in ("custom_jvp_call", "custom_vjp_call"):
            return self._with_rule(eqn)(extra, [*args])
        raise NotImplementedError(name)

    def _with_rule(self, eqn: JaxprEqn) -> Callable[..., list[Any]]:
        """A function with a custom derivative, in whose rule the equations are replaced too."""
        primal = lambda extra, args: self.run(eqn.params["call_jaxpr"], extra, *args)
        is_real = lambda x: jnp.issubdtype(x.aval.dtype, jnp.inexact)
        first = eqn.params["num_consts"]
        moving = [i for i, atom in enumerate(eqn.invars) if i >= first and is_real(atom)]

        def original(args: list[Any], *moved: Any) -> list[Any]:
            given = dict(zip(moving, moved, strict=True))
            return bind_in_context(eqn, [given.get(i, x) for i, x in enumerate(args)])

        def derive(transform: Callable[..., Any], inputs: Any, changes: Any) -> Any:
            extra, args = inputs

            def derivative(args: list[Any]) -> Any:
                return transform(functools.partial(original, args), [args[i] for i in moving])

            trace = jax.make_jaxpr(lambda x, t: derivative(x)(t), axis_env=self.axis_env)
            return self.run(trace(args, changes), extra, *args, *changes)

        if eqn.primitive.name == "custom_jvp_call":
            push = lambda fn, x: lambda t: jax.jvp(fn, x, t)[1]
            call: Any = jax.custom_jvp(primal)
            call.defjvp(lambda x, t: (call(*x), derive(push, x, [t[1][i] for i in moving])))
            return call

        def backward(inputs: Any, cotangents: list[Any]) -> Any:
            found = derive(lambda fn, x: jax.vjp(fn, *x)[1], inputs, cotangents)
            return None, [*map(dict(zip(moving, found, strict=True)).get, range(len(eqn.invars)))]

        call = jax.custom_vjp(primal)
        call.defvjp(lambda *inputs: (call(*inputs), inputs), backward)
        return call
