"""Raising when a program runs. No other module makes a host callback to report a failure.

The callback is `jax.debug.callback`, which is an effect. So it survives when only a gradient is
used, and JAX reports its error as a `RuntimeError` on every call. A pure callback, such as that of
`eqx.error_if`, is dropped with its value, and its error is a `ValueError` from the second call on.

There is no callback inside `so.unchecked`, and on some platforms one returns instead of raising.
So whoever makes a check also spoils the result that it protects.
"""

import atexit
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Bool, Int

from structops._core.folds import any_true, largest
from structops._core.meshes import AnyMesh, has_mapped_axis, replicated, usable
from structops._core.tiles import Bound, Tiling, plain_type, tiled
from structops._core.unchecked import CHECK_SCOPE, is_unchecked

_Tree = TypeVar("_Tree")
_Message = str | Callable[..., str]
_AXES = 4  # An error names a member by at most this many of its indices.


def raise_if(
    failed: Bool[ArrayLike, "..."],
    message: _Message,
    *details: Array,
    mesh: Mesh | None = None,
    by_member: bool = False,
) -> Bool[Array, ""]:
    """Raise a `RuntimeError` if any entry of `failed` is true: now, or else when the program runs.

    `message` is the text, or a function that makes it from the largest entry of each of `details`.
    Pass the same function each time, since programs are cached by it. Every device of `mesh`, or
    else of `failed`, raises. The result is `any_over_vmap(failed)`, known only after the check.
    Inside `so.unchecked` nothing is raised.

    The error names the first member of a `vmap` that failed. If `failed` is `by_member`, its own
    axes are a batch too, and the member is the first with the largest of `details[0]`.
    """
    if has_passed(failed):
        return np.False_  # type: ignore[return-value]
    failed = jnp.asarray(failed, bool)
    flag, *values = _largest_over_vmap(failed, *details)
    is_traced = isinstance(flag, jax.core.Tracer)
    if is_unchecked() or not (is_traced or flag):
        return flag
    values.append(_member(jax.lax.stop_gradient(details[0] if by_member else failed), by_member))
    if not is_traced:
        raise RuntimeError(_text(message, values))
    devices = usable(mesh, flag, values) or jax.typeof(flag).sharding.mesh
    if devices.empty or jax.sharding.get_abstract_mesh().manual_axes:
        return _check(message, flag, *values)
    if not has_mapped_axis(devices):
        return _on_every_device(message, devices, flag, *values)[0]
    # No `shard_map` may take an axis from `vmap`, so it is traced at lowering, when that is over.
    # The primitive has no effect, and the second check keeps it from being dropped.
    late = Bound(_on_every_device, message, devices)
    tiling = Tiling(late, (None,) * (1 + len(values)), (None,), (plain_type(flag),))
    return _check(message, *tiled(tiling, flag, *values), *values)


def has_passed(failed: ArrayLike) -> bool:
    """Whether `failed` is known to be all zero. The host reads it, so nothing is compiled."""
    is_known = not isinstance(failed, jax.core.Tracer)
    return (
        is_known and getattr(failed, "is_fully_addressable", True) and not np.asarray(failed).any()
    )


def _on_every_device(message: _Message, mesh: AnyMesh, flag: Array, *values: Array) -> list[Array]:
    """Left to itself, JAX calls back on the first device alone, and the others wait for it."""
    if is_unchecked():
        return [flag]
    local = functools.partial(_check, message)
    call = jax.shard_map(local, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    return [jax.jit(call)(*replicated((flag, *values)))]


def guarded(
    tree: _Tree, failed: Bool[ArrayLike, "..."], message: str, *, mesh: Mesh | None = None
) -> _Tree:
    """The arrays of `tree`, `spoiled` by a check that nothing can use them without.

    So a bad length never drives a loop, and no later check reports a mere consequence first.
    """
    return tree if has_passed(failed) else spoiled(tree, check(failed, message, mesh=mesh))


def check(
    failed: Bool[ArrayLike, "..."], message: str, *, mesh: Mesh | None = None
) -> Bool[Array, ""]:
    """`raise_if`, with a result that is true only for the members of a `vmap` that failed."""
    flag = raise_if(failed, message, mesh=mesh)
    return flag if has_passed(flag) else flag & any_true(jnp.asarray(failed, bool))


@jax.jit
def spoiled(tree: _Tree, failed: Bool[Array, ""]) -> _Tree:
    """`tree`, or if the check `failed`, NaN for its floats and their derivatives, and else 0."""

    def spoil(x: Array) -> Array:
        if jnp.issubdtype(x.dtype, jnp.inexact):
            return x * jnp.where(failed, jnp.nan, 1.0)
        return jnp.where(failed, jnp.zeros_like(x), x)

    return jax.tree.map(spoil, tree)


@functools.partial(jax.jit, static_argnums=0)
def _check(message: _Message, failed: Bool[Array, ""], *details: Array) -> Bool[Array, ""]:
    def fail() -> bool:
        with jax.named_scope(CHECK_SCOPE):
            # Without a CPU device, JAX's callback would raise an error about that instead of ours.
            # So ours comes first, and JAX's only keeps it in the program.
            values = details if _has_cpu() else _raise_p.bind(failed, *details, message=message)
            jax.debug.callback(functools.partial(_raise_on_host, message), *values)
        return True

    return jax.lax.cond(failed, fail, lambda: False)


def _has_cpu() -> bool:
    """Whether JAX has a CPU device, which `JAX_PLATFORMS=cuda` takes away."""
    try:
        return bool(jax.local_devices(backend="cpu"))
    except RuntimeError:
        return False


def _raise_directly(failed: Array, *details: Array, message: _Message) -> list[Array]:
    if failed:
        _raise_on_host(message, *details)
    return [failed]


def _lower_raise(ctx: Any, *args: Any, message: _Message) -> Any:
    """A callback that takes NumPy's arrays, and so needs no device for them."""
    if is_unchecked():
        return args[:1]
    call = functools.partial(_raise_directly, message=message)
    return mlir.emit_python_callback(
        ctx, call, None, args, ctx.avals_in, ctx.avals_out, has_side_effect=False
    )[0]


_raise_p = Primitive("raise")
_raise_p.multiple_results = True
_raise_p.def_impl(_raise_directly)
_raise_p.def_abstract_eval(lambda failed, *details, message: [failed])
mlir.register_lowering(_raise_p, _lower_raise, cacheable=False)


class _CheckFailedError(RuntimeError):
    """What a callback raises. JAX hands its text to the caller, in a `RuntimeError` of its own."""


def _text(message: _Message, details: Sequence[Array]) -> str:
    """The last of `details` is the member's index."""
    text = message if isinstance(message, str) else message(*details[:-1])
    index = tuple(i for i in np.asarray(details[-1]).tolist() if i >= 0)
    if not index:
        return text
    return f"{text} This is for member {index if index[1:] else index[0]} of the batch or vmap."


def _raise_on_host(message: _Message, *details: Array) -> NoReturn:
    _report_only_once()
    raise _CheckFailedError(_text(message, details))


@functools.cache
def _report_only_once() -> None:
    """Keep JAX from also logging our errors, and from raising the last one again at exit."""
    is_other = lambda record: not (record.exc_info and record.exc_info[0] is _CheckFailedError)
    logging.getLogger(jax.debug.callback.__module__).addFilter(is_other)
    atexit.register(_forget_failure)  # It runs before JAX's, which was registered earlier.


def _forget_failure() -> None:
    """JAX keeps the outcome of each device's last program with effects, so run one that passes."""
    try:
        jax.effects_barrier()
    except RuntimeError as error:
        if _CheckFailedError.__name__ not in str(error):
            return
        with jax.set_mesh(None):
            for device in jax.local_devices():
                _check("", jax.device_put(False, device))


def any_over_vmap(flag: Bool[ArrayLike, "..."]) -> Bool[Array, ""]:
    """Whether any entry of `flag` is true, for any member of any enclosing `vmap`.

    The result is never batched, so a `lax.cond` on it stays a branch and runs only one side.
    """
    return _largest_over_vmap(jnp.asarray(flag, bool))[0]


def _member(severity: Array, by_member: bool) -> Int[Array, " axes"]:
    """The index of the first largest `severity`, over the axes of `vmap` too, and then -1s."""
    nowhere = jnp.full(_AXES, -1, jnp.int32)  # NumPy's would be a leaf of a function that checks.
    if jax.sharding.get_abstract_mesh().manual_axes:  # It would count from this device's share.
        return nowhere
    if not by_member:
        return _locate(any_true(severity), nowhere)[1]
    locate = lambda severity: _locate(severity, nowhere)
    for _ in range(severity.ndim):
        locate = jax.vmap(locate, out_axes=None)
    return locate(replicated(severity))[1]


@jax.jit
@jax.custom_batching.custom_vmap
def _locate(severity: Array, index: Int[Array, " axes"]) -> tuple[Array, Array]:
    return severity, index


@_locate.__wrapped__.def_vmap  # type: ignore[attr-defined]
def _locate_in_batch(size: int, batched: Any, severity: Array, index: Array) -> tuple[Any, Any]:
    if not size:
        return (largest(severity), jnp.full(_AXES, -1, jnp.int32)), (False, False)
    first = jnp.argmax(replicated(severity)).astype(jnp.int32)
    inner = replicated(index)[first] if batched[1] else index
    return _locate(largest(severity), jnp.append(first, inner[:-1])), (False, False)


def _largest_over_vmap(*arrays: Array) -> tuple[Array, ...]:
    """The largest entry of each array, over the axes of `vmap` too, and at least zero."""
    return _largest(*jax.lax.stop_gradient(arrays))


@jax.jit
@jax.custom_batching.custom_vmap
def _largest(*arrays: Array) -> tuple[Array, ...]:
    return tuple(map(largest, arrays))


@_largest.__wrapped__.def_vmap  # type: ignore[attr-defined]
def _largest_of_batch(size: int, batched: Any, *arrays: Array) -> tuple[Any, Any]:
    return _largest(*arrays), (False,) * len(arrays)
