"""One operator on many devices."""

from typing import Any

from jax.sharding import Mesh

from structops._core.meshes import replicated
from structops.operators._base import Operator
from structops.operators._matrices.dense import as_operator
from structops.operators._sharding.devices import with_mesh


def shard(op: Any, mesh: Mesh) -> Operator:
    """The same operator, with its work spread over all the devices of `mesh`.

    A kernel's rows are spread, wherever it is nested, and so are the like members of a batch or
    a block-diagonal. Sizes need not divide. Anything else is computed on every device. The type
    and the leaves stay as they are, what is built from the result is sharded too, and the arrays
    that come out are whole on every device. A sharded kernel computes every tile, and has no
    Kalman filter, so leave a time series as it is.

    Args:
        op: Any operator, or a batch.
        mesh: From `jax.make_mesh` or `jax.sharding.Mesh`, with any number of axes. It may span
            processes, after `jax.distributed.initialize`. Under `jax.set_mesh`, the mesh that was
            set is used in its place.

    Example:
        >>> import jax, jax.numpy as jnp, structops as so
        >>> mesh = jax.make_mesh((jax.device_count(),), ("devices",))
        >>> op = so.shard(so.Kernel(so.kernels.RBF(), jnp.arange(3.0)), mesh)
        >>> print((op.add_diagonal(1.0) @ jnp.ones(3)).round(2))
        [2.74 3.21 2.74]
    """
    if not isinstance(mesh, Mesh):
        raise TypeError(
            f"mesh must be a jax.sharding.Mesh, as from jax.make_mesh, but got {mesh!r}."
        )
    if not mesh.axis_names or mesh.manual_axes:
        raise ValueError(f"mesh must have one or more axes, Auto or Explicit, but got {mesh}.")
    return with_mesh(replicated(as_operator(op, "op")), mesh)
