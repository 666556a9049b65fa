"""The main operations beside dense JAX, on the default device, with their answers checked.

It needs only the package's own dependencies, and prints each row as it goes. On a CPU the sizes are
small, so that it shows only that everything runs. Words on the command line choose rows.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from _timing import compiled, seconds

import structops as so

ON_CPU = jax.default_backend() == "cpu"
rng = np.random.default_rng(0)


def size(on_accelerator, on_cpu):
    return on_cpu if ON_CPU else on_accelerator


def normal(*shape):
    return rng.normal(size=shape).astype(np.float32)


def dense_rbf(lengthscale, x):
    x = x / lengthscale
    if x.shape[1] <= 4:
        return jnp.exp(-0.5 * jnp.sum((x[:, None] - x) ** 2, axis=-1))
    norms = jnp.sum(x * x, axis=1)
    return jnp.exp(x @ x.T - 0.5 * (norms[:, None] + norms))


def rbf(lengthscale, x):
    return so.Kernel(so.kernels.RBF(lengthscale), x)


def product(d, columns, gradient=False):
    n = size(30_000 if gradient else 50_000, 600)

    def using(matrix):
        multiply = lambda lengthscale, x, v: matrix(lengthscale, x) @ v
        loss = lambda lengthscale, x, v: jnp.sum(v * multiply(lengthscale, x, v))
        return jax.grad(loss, (0, 1)) if gradient else multiply

    args = np.float32(d**0.5), normal(n, d), normal(n, columns)
    return f"n = {n}, d = {d}, {columns} col.", using(rbf), using(dense_rbf), args, 1e-3


def argmin():
    n = size(50_000, 600)
    distance = lambda a, b: jnp.sum((a - b) ** 2, axis=-1)
    ours = lambda x, y: distance(x, y[so.Kernel(distance, x, y).argmin(1)])
    dense = lambda x, y: distance(x, y[jnp.argmin(distance(x[:, None], y), axis=1)])
    return f"n = {n}, d = 3", ours, dense, (normal(n, 3), normal(n, 3)), 1e-5


def dense_likelihood(matrix, y):
    lower = jnp.linalg.cholesky(matrix)
    white = jax.scipy.linalg.solve_triangular(lower, y, lower=True)
    return white @ white + 2 * jnp.sum(jnp.log(jnp.diagonal(lower)))


def cg_step():
    n = size(30_000, 600)
    x = normal(n, 3)
    y = np.sin(x.sum(1)) + 0.3 * normal(n)

    def ours(p, x, y):
        op = rbf(p[0], x).add_diagonal(p[1])
        return sum(so.inv_quad_logdet(op, y, key=jax.random.key(0), solver=so.CG()))

    dense = lambda p, x, y: dense_likelihood(dense_rbf(p[0], x) + p[1] * jnp.eye(n), y)
    steps = map(jax.value_and_grad, (ours, dense))
    return f"n = {n}, d = 3", *steps, (np.float32([1, 0.2]), x, y), 5e-2


def attention():
    lengths = rng.integers(8, 64, size(256, 8))
    lengths[0] = size(1024, 100)
    batch = so.Ragged.from_list([normal(length, 4, 32) for length in lengths])
    real = np.arange(lengths.max()) < lengths[:, None]
    padded = np.zeros((*real.shape, 4, 32), np.float32)
    padded[real] = batch.values[: lengths.sum()]

    def dense(batch, padded, real):
        scores = jnp.einsum("bihf,bjhf->bhij", padded, padded) / 32**0.5
        weights = jax.nn.softmax(scores, where=real[:, None, None])
        return jnp.einsum("bhij,bjhf->bihf", weights, padded)[np.nonzero(mask)]

    mask = real
    ours = lambda batch, *_: so.ragged.attention(batch, batch, batch).values[: lengths.sum()]
    label = f"{len(lengths)} segments, longest {lengths.max()}"
    return label, ours, dense, (batch, padded, real), 1e-4


def sparse_cholesky():
    side = size(150, 24)
    path = scipy.sparse.diags_array([2.0, -1.0, -1.0], offsets=[0, 1, -1], shape=(side, side))
    grid = scipy.sparse.kronsum(path, path).tocoo()
    values, shape = grid.data.astype(np.float32), grid.shape

    def ours(p, y):
        op = so.psd(so.Sparse(p[0] * values, grid.row, grid.col, shape)).add_diagonal(p[1])
        return sum(so.inv_quad_logdet(op, y))

    def dense(p, y):
        matrix = (p[1] * jnp.eye(side**2)).at[grid.row, grid.col].add(p[0] * values)
        return dense_likelihood(matrix, y)

    steps = map(jax.value_and_grad, (ours, dense))
    return f"a {side} × {side} lattice", *steps, (np.float32([1, 0.1]), normal(side**2)), 1e-3


ROWS = [
    ("kernel product", product, 3, 1),
    ("kernel product", product, 3, 11),
    ("kernel product", product, 16, 11),
    ("its gradient", product, 3, 1, True),
    ("its gradient", product, 16, 11, True),
    ("argmin", argmin),
    ("CG step", cg_step),
    ("ragged attention", attention),
    ("sparse Cholesky", sparse_cholesky),
]


def timed(fn, args):
    """The seconds to run and to compile, and the result."""
    program, compiling = compiled(fn, *args)
    once, result = seconds(program, *args, repeats=1)
    repeats = min(int(size(1, 0.01) / once), 30)
    return seconds(program, *args, repeats=repeats)[0] if repeats else once, compiling, result


def main(words):
    print(f"JAX {jax.__version__}, float32, {jax.devices()[0].device_kind}")
    print("| work | size | structops | compile | dense JAX | ratio | difference |")
    print("|---|---|---|---|---|---|---|", flush=True)
    wrong = []
    for name, case, *options in ROWS:
        if words and not any(word in name for word in words):
            continue
        label, ours, dense, args, tolerance = case(*options)
        args = jax.device_put(args)
        fast, compiling, actual = timed(ours, args)
        with jax.default_matmul_precision("highest"):  # As ours are.
            slow, _, expected = timed(dense, args)
        pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
        difference = np.max([np.abs(a - e).max() / np.abs(e).max() for a, e in pairs])
        if not difference <= tolerance:
            wrong.append(f"{name} ({label})")
        print(
            f"| {name} | {label} | {1e3 * fast:.2f} ms | {compiling:.1f} s | {1e3 * slow:.2f} ms "
            f"| {slow / fast:.2f}× | {difference:.0e} |",
            flush=True,
        )
    if wrong:
        sys.exit(f"The answers differ for: {', '.join(wrong)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
