"""What the types of arrays say about a mesh of devices, and how to change it."""

import contextlib
import functools
import operator
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import equinox as eqx
import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jaxtyping import Array, PyTree

AnyMesh = Mesh | AbstractMesh
_Function = TypeVar("_Function", bound=Callable[..., Any])


def usable(mark: Mesh | None, *inputs: Any) -> AnyMesh | None:
    """The mesh over which to divide work on `inputs` that is marked for the mesh `mark`, if any.

    Inside a `shard_map` there is none, since the work is already that of one device. Under
    `jax.set_mesh`, JAX allows only the mesh that was set. Otherwise the result is `mark`. Its axes
    are made Auto unless an input is on Explicit axes, because such arrays mix badly with plain
    ones.
    """
    current = jax.sharding.get_abstract_mesh()
    if mark is None or current.manual_axes:
        return None
    if not current.empty:
        return current
    if any(map(is_explicit, jax.tree.leaves(inputs))):
        return mark
    return Mesh(mark.devices, mark.axis_names, (AxisType.Auto,) * len(mark.axis_names))


def has_mapped_axis(mesh: AnyMesh) -> bool:
    """Whether an enclosing `jax.vmap` runs over arrays that are cut along an axis of `mesh`."""
    free: list[Hashable] = []
    note = lambda: free.extend(jax.sharding.get_abstract_mesh().manual_axes)
    with contextlib.suppress(ValueError):  # JAX 0.12 refuses a `shard_map` that has no axis left.
        jax.eval_shape(jax.shard_map(note, mesh=mesh, in_specs=(), out_specs=None))
    return len(free) < len(mesh.axis_names)


def is_explicit(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and bool(jax.typeof(leaf).sharding.mesh.explicit_axes)


def _is_cut(leaf: Any) -> bool:
    return is_explicit(leaf) and any(jax.typeof(leaf).sharding.spec)


def _mesh_of(leaf: Any) -> AnyMesh:
    return (jax.typeof(leaf) if isinstance(leaf, jax.core.Tracer) else leaf).sharding.mesh


def _map_once(fn: Callable[[Array], Array], tree: PyTree) -> PyTree:
    """`fn` of each JAX array. One that is held twice stays one, as `A @ A.T` needs."""
    leaves, structure = jax.tree.flatten(tree)
    arrays = {id(leaf): leaf for leaf in leaves if isinstance(leaf, jax.Array)}
    new = {key: fn(array) for key, array in arrays.items()}
    return jax.tree.unflatten(structure, [new.get(id(leaf), leaf) for leaf in leaves])


def replicated(tree: PyTree) -> PyTree:
    """`tree`, with every array that is cut along Explicit axes whole on each device."""
    if not any(map(_is_cut, jax.tree.leaves(tree))):
        return tree
    gather = lambda x: jax.reshard(x, NamedSharding(_mesh_of(x), jax.P())) if _is_cut(x) else x
    return _map_once(gather, tree)


def cut_like(tree: PyTree, others: PyTree, axis: int = 0) -> PyTree:
    """`tree`, cut along `axis` alone as one of `others` is, if any is cut along it.

    `jax.vmap` wants one sharding for all that it maps, and expects it back from a batch rule.
    """
    cut = [x for x in jax.tree.leaves(others) if _is_cut(x) and jax.typeof(x).sharding.spec[axis]]
    if not cut:
        return tree
    mesh, names = _mesh_of(cut[0]), jax.typeof(cut[0]).sharding.spec[axis]
    spec = lambda x: jax.P(*[None] * (axis % x.ndim), names)
    return _map_once(lambda x: jax.reshard(x, NamedSharding(mesh, spec(x))), tree)


def on_any_mesh(fn: _Function) -> _Function:
    """Let an entry point, which knows nothing of meshes, take arrays cut along Explicit axes.

    It runs with those axes made Auto, so that the compiler divides its work. A result's first axis
    is cut as an argument's of that length was, if it is a batch axis or belongs to an operator or
    a `Ragged`. All else comes back whole.

    A user's code is typed for the mesh that it was written under, and may close over arrays on
    it. If an argument holds any, or no mesh is set, the arguments are gathered instead.
    """

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        leaves = jax.tree.leaves((args, kwargs))
        if any(map(_is_cut, leaves)):
            return under_auto_axes(with_ties(fn), *args, **kwargs)
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
        return (with_ties(fn) if is_traced else fn)(*args, **kwargs)

    return call  # type: ignore[return-value]


def with_ties(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, after each operator among its arguments has tied the factors that it holds twice."""

    def call(*args: Any, **kwargs: Any) -> Any:
        has_ties = lambda part: hasattr(type(part), "_tied")
        parts, tree = jax.tree.flatten((args, kwargs), is_leaf=has_ties)
        new = [part._tied() if has_ties(part) else part for part in parts]
        if any(map(operator.is_not, new, parts)):
            args, kwargs = jax.tree.unflatten(tree, new)
        return fn(*args, **kwargs)

    return call


def under_auto_axes(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """What `on_any_mesh` does, also where only an enclosing `vmap` has an axis that is cut."""
    mesh, given = jax.sharding.get_abstract_mesh(), (args, kwargs)
    if not mesh.explicit_axes and not any(map(_is_cut, jax.tree.leaves(given))):
        return fn(*args, **kwargs)
    cuts = {len(x): jax.typeof(x).sharding.spec[0] for x in jax.tree.leaves(given) if _is_cut(x)}
    parts = jax.tree.leaves(given, is_leaf=_is_module)
    batches = {size for part in parts for size in _batch_shape(part)[:1]}
    if not mesh.explicit_axes or any(map(_is_users, jax.tree.leaves(given, is_leaf=_is_users))):
        args, kwargs = replicated(given)
        result = fn(*args, **kwargs)
        if not mesh.explicit_axes:
            return result
    else:
        auto = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
        # A traced value on no mesh, such as a Python number, would get a cotangent on Auto axes.
        is_bare = lambda x: isinstance(x, jax.core.Tracer) and not is_explicit(x)
        given = _map_once(lambda x: jax.reshard(x, jax.P()) if is_bare(x) else x, given)
        with jax.sharding.use_abstract_mesh(auto):
            args, kwargs = _map_once(
                lambda x: jax.reshard(x, jax.P()) if is_explicit(x) else x, given
            )
            result = fn(*args, **kwargs)

    def place(part: Any) -> Any:
        def one(x: Array) -> Array:
            is_kept = x.ndim and (_is_module(part) or len(x) in batches)
            cut = cuts.get(len(x)) if is_kept else None
            return jax.reshard(x, jax.P(cut) if cut else jax.P())

        return _map_once(one, part)

    return jax.tree.map(place, result, is_leaf=_is_module)


def _is_module(part: Any) -> bool:
    return isinstance(part, eqx.Module)


def _batch_shape(part: Any) -> tuple[int, ...]:
    return part.shape[:-2] if eqx.is_array(part) else getattr(part, "batch_shape", ())


def _is_users(part: Any) -> bool:
    """Whether `part` is code from outside this package, or the trace of such code."""
    if not (callable(part) or _is_module(part)):
        return False
    is_ours = str(getattr(part, "__module__", "")).startswith("structops.")
    return not is_ours or getattr(part, "_is_traced_function", False)


def varying_axes(value: Any) -> frozenset[Hashable]:
    """The mesh axes over which `value` differs, inside a `jax.shard_map`."""
    return jax.typeof(value).manual_axis_type.varying


def varying_over(value: Array, axes: Iterable[Hashable]) -> Array:
    """`value`, typed as differing over all of `axes`, inside a `jax.shard_map`."""
    missing = tuple(sorted(set(axes) - varying_axes(value), key=str))
    return jax.lax.pcast(value, missing, to="varying") if missing else value
