import jax
import numpy as np

from structops.kernels._engine import products as _engine


def prepared(k, x, y=None):
    points = (x, x if y is None else y)
    return _engine.prepare(k, *(jax.ShapeDtypeStruct(p.shape[1:], p.dtype) for p in points))


def naive(k, x, y):
    """The matrix, with none of the engine's rewriting."""
    with jax.default_matmul_precision("highest"):
        return jax.vmap(lambda a: jax.vmap(lambda b: k(a, b))(y))(x)


def assert_close(actual, expected, tolerance):
    """Each leaf agrees, to `tolerance` of its largest entry."""
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    for a, e in pairs:
        assert np.shape(a) == np.shape(e)
        scale = np.abs(e).max(initial=0)
        np.testing.assert_allclose(a, e, rtol=0, atol=tolerance * scale, equal_nan=False)
