"""A sum over tiles as a JAX primitive.

The derivative, the transpose and the batch of a sum over tiles are sums over the same tiles, of the
derivative, transpose and batch of the function of one tile. So each rule binds the primitive again
with a transformed function, no tile is ever stored for a backward pass, and derivatives of every
order take bounded memory. The loop itself is built at lowering, when the platform is known, by a
subclass of `Tiling`: one for kernel matrices, and one for the segments of a ragged batch.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from structops._core.arrays import own_settings
from structops._core.meshes import cut_like, replicated, varying_axes, varying_over

_tiled_p = Primitive("tiled")
_tiled_p.multiple_results = True

Types = tuple[jax.ShapeDtypeStruct, ...]


@dataclasses.dataclass(frozen=True, init=False)
class Bound:
    """A `functools.partial` that compares by its contents, so that JAX's caches know it again."""

    function: Callable[..., Any]
    settings: tuple[Hashable, ...]

    def __init__(self, function: Callable[..., Any], *settings: Hashable) -> None:
        object.__setattr__(self, "function", function)
        object.__setattr__(self, "settings", settings)

    def __call__(self, *args: Any) -> Any:
        return self.function(*self.settings, *args)

    def __repr__(self) -> str:
        return self.function.__name__.strip("_")


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A sum over tiles. This class has just one tile, which sees every array whole.

    `function` takes the part of each input that belongs to one tile, and returns that tile's share
    of each output. `inputs` and `outputs` give each array's place, which tells the loop how to cut
    the array and means nothing to the primitive. `results` are the types of the whole outputs.
    """

    function: Callable[..., Sequence[Array]]
    inputs: tuple[Any, ...]
    outputs: tuple[Any, ...]
    results: Types

    batch_axis: ClassVar[int] = 0
    """Where a batch axis goes so that no place changes its meaning: 0 or -1."""
    layout_inputs: ClassVar[int] = 0
    """How many of the first inputs decide which tiles there are."""

    def run(self, on_cpu: bool, *args: Array) -> list[Array]:
        """Visit every tile, and add up what `function` returns."""
        return list(self.function(*args))

    def in_turn(self, loop: Callable[..., list[Array]], size: int, *args: Array) -> list[Array]:
        """`loop(*args)`, which takes the `size` members of a batch one at a time."""
        return loop(*args)

    def share_types(self, parts: Sequence[Any]) -> Types:
        """The types of a tile's shares of the outputs, given its parts of the inputs."""
        return self.results

    def derived(self, kept: Sequence[int], linear: tuple[Any, ...], **changes: Any) -> Self:
        """The same tiles, for the inputs numbered in `kept` and then new ones at places `linear`.

        The new inputs are tangents or cotangents, so the new function is linear in them.
        """
        return dataclasses.replace(self, inputs=pick(self.inputs, kept) + linear, **changes)


def tiled(tiling: Tiling, *args: Any) -> list[Array]:
    """The outputs of `tiling`, for its inputs `args`."""
    # Inside `jax.shard_map`, all operands must differ over the same mesh axes.
    axes = frozenset().union(*map(varying_axes, args))
    return _tiled_p.bind(*replicated([varying_over(arg, axes) for arg in args]), tiling=tiling)


def sealed(
    function: Callable[..., Sequence[Array]], *args: Any, always: bool = False
) -> list[Array]:
    """`function(*args)`, traced as if no argument varied over the axes of a `jax.shard_map`.

    A stored jaxpr is typed for arguments that don't vary, and cannot run on others directly. With
    `always`, the call is a primitive outside a `shard_map` too, so its derivatives are traced at
    lowering.
    """
    if not (always or any(map(varying_axes, args))):
        return list(function(*args))
    results = tuple(map(plain_type, jax.eval_shape(function, *map(plain_type, args))))
    return tiled(Tiling(function, (None,) * len(args), (None,) * len(results), results), *args)


def plain_type(value: Any) -> jax.ShapeDtypeStruct:
    """The shape and dtype of `value`, and nothing else of its type."""
    return jax.ShapeDtypeStruct(
        value.shape, jax.dtypes.canonicalize_dtype(value.dtype, allow_extended_dtype=True)
    )


def jvp_in(
    function: Callable[..., Any], varied: Sequence[int], args: Sequence[Any], tangents: Any
) -> Any:
    """The derivative of `function` at `args`, where only those numbered in `varied` move."""
    partial = lambda *values: function(*_replaced(args, varied, values))
    return jax.jvp(partial, pick(args, varied), tuple(tangents))[1]


def pick(items: Sequence[Any], indices: Sequence[int]) -> tuple[Any, ...]:
    return tuple(items[i] for i in indices)


def _replaced(items: Sequence[Any], indices: Sequence[int], values: Sequence[Any]) -> list[Any]:
    """`items`, with `values` at the positions `indices`."""
    new = dict(zip(indices, values, strict=True))
    return [new.get(i, item) for i, item in enumerate(items)]


@_tiled_p.def_abstract_eval
def _abstract_eval(*avals: Any, tiling: Tiling) -> list[Any]:
    like = max(avals, key=lambda aval: not aval.sharding.mesh.empty)
    sharding = like.sharding.update(spec=jax.P())
    return [
        like.update(shape=result.shape, dtype=result.dtype, weak_type=False, sharding=sharding)
        for result in tiling.results
    ]


@functools.partial(jax.jit, static_argnums=0)
def _compiled(tiling: Tiling, *args: Array) -> list[Array]:
    return _tiled_p.bind(*args, tiling=tiling)


@_tiled_p.def_impl
def _impl(*args: Array, tiling: Tiling) -> list[Array]:
    with jax.disable_jit(False):
        return _compiled(tiling, *args)


def _lower(on_cpu: bool, ctx: Any, *args: Any, tiling: Tiling) -> Any:
    ctx = ctx.replace(avals_in=[jax.core.ShapedArray(a.shape, a.dtype) for a in ctx.avals_in])
    with own_settings():  # Derivative rules are traced only here.
        return mlir.lower_fun(functools.partial(tiling.run, on_cpu))(ctx, *args)


def _tangents_of_tile(
    function: Callable[..., Any], varied: tuple[int, ...], inexact: tuple[int, ...], *args: Array
) -> Sequence[Array]:
    primals, tangents = args[: -len(varied)], args[-len(varied) :]
    return jvp_in(lambda *values: pick(function(*values), inexact), varied, primals, tangents)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, tiling: Tiling) -> Any:
    outs = tiled(tiling, *primals)
    moves = lambda x: type(x) is not ad.Zero and jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)
    varied = tuple(i for i, tangent in enumerate(tangents) if moves(tangent))
    inexact = tuple(i for i, out in enumerate(outs) if moves(out))
    zeros = [ad.Zero(jax.typeof(out).to_tangent_aval()) for out in outs]
    if not (varied and inexact):
        return outs, zeros
    derivative = tiling.derived(
        range(len(primals)),
        pick(tiling.inputs, varied),
        function=Bound(_tangents_of_tile, tiling.function, varied, inexact),
        outputs=pick(tiling.outputs, inexact),
        results=pick(tiling.results, inexact),
    )
    return outs, _replaced(zeros, inexact, tiled(derivative, *primals, *pick(tangents, varied)))


def _cotangents_of_tile(
    transpose: Tiling, order: tuple[int, ...], used: tuple[int, ...], *parts: Any
) -> Sequence[Array]:
    """`transpose` still has the forward function, whose arguments are numbered in `order`."""
    known, cotangents = parts[: -len(used)], parts[-len(used) :]

    def partial(*values: Array) -> Sequence[Array]:
        return pick(transpose.function(*_replaced(order, order, [*known, *values])), used)

    return jax.linear_transpose(partial, *transpose.share_types(parts))(cotangents)


def _transpose(cotangents: Sequence[Any], *args: Any, tiling: Tiling) -> list[Array | None]:
    linear = [i for i, arg in enumerate(args) if ad.is_undefined_primal(arg)]
    known = [i for i in range(len(args)) if i not in linear]
    used = tuple(i for i, cotangent in enumerate(cotangents) if type(cotangent) is not ad.Zero)
    if not used:
        return [None] * len(args)
    transpose = tiling.derived(
        known,
        pick(tiling.outputs, used),
        outputs=pick(tiling.inputs, linear),
        results=tuple(plain_type(args[i].aval) for i in linear),
    )
    function = Bound(_cotangents_of_tile, transpose, (*known, *linear), used)
    operands = pick(args, known) + pick(cotangents, used)
    outs = tiled(dataclasses.replace(transpose, function=function), *operands)
    return _replaced([None] * len(args), linear, outs)


def _batch_of_tile(
    function: Callable[..., Any], in_axes: tuple[int | None, ...], axis: int, *parts: Any
) -> Sequence[Array]:
    return jax.vmap(function, in_axes, axis)(*parts)


def _batch(args: Sequence[Array], axes: Sequence[Any], *, tiling: Tiling) -> Any:
    mapped = [i for i, axis in enumerate(axes) if axis is not None]
    take_turns = mapped[0] < tiling.layout_inputs
    axis = 0 if take_turns else tiling.batch_axis
    given = [jnp.moveaxis(args[i], axes[i], axis) for i in mapped]
    members = replicated(given)
    if take_turns:  # Side by side, each member would also pay for the tiles of all the others.
        one = lambda args, member: tiled(tiling, *_replaced(args, mapped, member))
        loop = lambda *args: jax.lax.map(functools.partial(one, args), pick(args, mapped))
        outs = tiling.in_turn(loop, members[0].shape[0], *_replaced(args, mapped, members))
        return cut_like(outs, given), [0] * len(outs)
    size = members[0].shape[axis]
    in_axes = tuple(None if a is None else axis for a in axes)
    widened = lambda shape: (*shape, size) if axis else (size, *shape)
    batch = dataclasses.replace(
        tiling,
        function=Bound(_batch_of_tile, tiling.function, in_axes, axis),
        results=tuple(jax.ShapeDtypeStruct(widened(r.shape), r.dtype) for r in tiling.results),
    )
    outs = tiled(batch, *_replaced(args, mapped, members))
    return cut_like(outs, given, axis), [axis % out.ndim for out in outs]


mlir.register_lowering(_tiled_p, functools.partial(_lower, False))
mlir.register_lowering(_tiled_p, functools.partial(_lower, True), platform="cpu")
ad.primitive_jvps[_tiled_p] = _jvp
ad.primitive_transposes[_tiled_p] = _transpose
batching.primitive_batchers[_tiled_p] = _batch
