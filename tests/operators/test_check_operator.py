import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import structops as so
from structops.testing import check_operator
from tests.operators.zoo import Cumulative, Zoo, joined, lift

pytestmark = pytest.mark.usefixtures("quick_compile")
blocks = scipy.linalg.block_diag

BUILT_IN = {
    "dense": lambda z: z.dense(4, 4),
    "psd": lambda z: z.psd(4),
    "diagonal": lambda z: z.diagonal(4),
    "identity": lambda z: z.identity(4),
    "zero": lambda z: z.zero(3, 4),
    "low_rank": lambda z: z.low_rank(3, 4),
    "triangular": lambda z: z.triangular(4),
    "toeplitz": lambda z: z.toeplitz(37, 30),
    "sparse": lambda z: z.sparse(5, 4),
    "banded": lambda z: z.banded(5),
    "function": lambda z: z.function(3, 4),
    "jacobian": lambda z: z.jacobian(3, 4),
    "kernel": lambda z: z.kernel(4),
    "cross_kernel": lambda z: z.cross_kernel(3, 4),
    "scaled_product": lambda z: lift(
        lambda a, b: 2 * (a @ b), None, z.diagonal(4), z.triangular(4)
    ),
    "hadamard": lambda z: lift(lambda a, b: a * b, None, z.toeplitz(3, 4), z.cross_kernel(3, 4)),
    "indexed_transposed_user": lambda z: lift(lambda a: a.T[np.array([2, 0, 2])], None, z.user(4)),
    "block_diag": lambda z: lift(so.block_diag, blocks, z.diagonal(1), z.psd(2), z.diagonal(1)),
    "concatenated": lambda z: joined(1, [z.diagonal(3), z.low_rank(3, 2)]),
    "kron": lambda z: lift(so.kron, np.kron, z.diagonal(2), z.triangular(3)),
    "stack_and_repeat": lambda z: lift(
        lambda *a: so.repeat(so.stack(a), 2),
        lambda *a: np.stack([np.stack(a)] * 2),
        z.diagonal(3),
        z.triangular(3),
    ),
    "batch_sum": lambda z: lift(
        lambda *a: so.stack(a).sum(0), lambda a, b: a + b, z.function(3, 4), z.function(3, 4)
    ),
}


@pytest.mark.full(optimized=False)
@pytest.mark.parametrize("name", BUILT_IN)
def test_built_in(name, dtype, rng):
    build, matrix = BUILT_IN[name](Zoo(rng, dtype))
    op = build()
    assert op.dtype == dtype
    check_operator(op, matrix)


class WrongTranspose(Cumulative):
    def _rmatmul(self, x):
        return self._matmul(x)


class FalselySymmetric(Cumulative):
    is_psd = True


class NoGradient(Cumulative):
    def _matmul(self, x):
        return jax.lax.stop_gradient(self._dense()) @ x

    def _dense(self):
        return jnp.tril(jnp.ones((3, 3))) * self.weights


class Concrete(Cumulative):
    def _matmul(self, x):
        return jnp.cumsum(np.asarray(self.weights)[:, None] * x, axis=0)


class NumberLeaf(Cumulative):
    size: int = eqx.field(default=3)


@pytest.mark.parametrize(
    ("kind", "complaint"),
    [
        (WrongTranspose, "is off by"),
        (FalselySymmetric, "not symmetric"),
        (NoGradient, "under jvp and grad"),
        (Concrete, "raised Tracer.* in to_dense"),
        (NumberLeaf, r"op\.size is not an array"),
    ],
)
def test_faults_are_named(kind, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check_operator(kind(jnp.array([1.0, 2.0, 3.0])))


def test_expected_matrix_is_the_oracle():
    with pytest.raises(AssertionError, match="op @ x is off by"):
        check_operator(so.Identity(2), 2 * np.eye(2))
