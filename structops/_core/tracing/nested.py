"""Running a jaxpr with changes that reach inside its control flow."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Literal

from structops._core.tracing.jaxprs import bind

CHECKPOINTS = ("checkpoint", "remat2")
_BODIES = {
    "jit": ("jaxpr",),
    "closed_call": ("call_jaxpr",),
    "scan": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
    **dict.fromkeys(CHECKPOINTS, ("jaxpr",)),
}


def bodies(eqn: Any) -> list[Any]:
    """The jaxprs that a call, a branch or a loop runs. A custom rule's are not among them."""
    if eqn.primitive.name == "cond":
        return list(eqn.params["branches"])
    return [eqn.params[name] for name in _BODIES.get(eqn.primitive.name, ())]


def constants(jaxpr: Any) -> Iterator[Any]:
    """The constant arrays and the literals of a jaxpr and of its `bodies`, in a fixed order."""
    yield from getattr(jaxpr, "consts", ())
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    for eqn in jaxpr.eqns:
        yield from (atom for atom in eqn.invars if isinstance(atom, Literal))
        for body in bodies(eqn):
            yield from constants(body)
    yield from (atom for atom in jaxpr.outvars if isinstance(atom, Literal))


def run_changed(
    jaxpr: Any,
    args: Sequence[Any],
    enters: Callable[[Any], bool],
    *,
    values: dict[int, Any] | None = None,
    apply: Callable[[Any, Sequence[Any]], list[Any]] = bind,
) -> list[Any]:
    """The results of a jaxpr, with `values` in place of the `constants` that have those ids.

    An equation for which `enters` is true is traced again with the same changes in its `bodies`.
    `apply` runs all others.
    """
    new = values or {}
    consts = [new.get(id(const), const) for const in getattr(jaxpr, "consts", ())]
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
    read = lambda atom: new.get(id(atom), atom.val) if isinstance(atom, Literal) else known[atom]
    run = lambda body, *args: run_changed(body, args, enters, values=new, apply=apply)
    for eqn in jaxpr.eqns:
        operands = list(map(read, eqn.invars))
        outs = again(eqn, run, operands) if bodies(eqn) and enters(eqn) else apply(eqn, operands)
        known.update(zip(eqn.outvars, outs, strict=True))
    return list(map(read, jaxpr.outvars))


def again(eqn: Any, run: Callable[..., list[Any]], args: list[Any]) -> list[Any]:
    """`eqn`, with `run(body, *args)` for each of its bodies, which may close over new arrays."""
    name, params = eqn.primitive.name, eqn.params
    calls = [lambda *args, body=body: run(body, *args) for body in bodies(eqn)]
    if name == "cond":
        return lax.switch(args[0], calls, *args[1:])
    if name == "while":
        first, start = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        test = lambda carry: calls[0](*args[:first], *carry)[0]
        return lax.while_loop(test, lambda c: calls[1](*args[first:start], *c), args[start:])
    if name == "scan":
        return _scan_again(eqn, calls[0], args)
    if name in CHECKPOINTS:
        prevent_cse = params["prevent_cse"]
        prevent_cse = any(prevent_cse) if isinstance(prevent_cse, tuple) else prevent_cse
        return jax.checkpoint(calls[0], prevent_cse=prevent_cse, policy=params["policy"])(*args)
    return calls[0](*args)


def _scan_again(eqn: Any, body: Callable[..., list[Any]], args: list[Any]) -> list[Any]:
    """What is scanned over has an axis more outside the body than in it, and follows the rest."""
    inner = eqn.params["jaxpr"]
    count = lambda atoms, avals: sum(
        atom.aval.ndim == aval.ndim for atom, aval in zip(atoms, avals, strict=True)
    )
    carried, stop = count(eqn.outvars, inner.out_avals), count(eqn.invars, inner.in_avals)

    def step(carry: list[Any], xs: list[Any]) -> Any:
        outs = body(*args[: stop - carried], *carry, *xs)
        return outs[:carried], outs[carried:]

    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    carry, ys = lax.scan(step, args[stop - carried : stop], args[stop:], **options)
    return [*carry, *ys]
