"""Toeplitz matrices in linear memory. `diagonals` run from the top right corner to the bottom left.

The preconditioner is that of Chan, Ng and Yip (2001), "The best circulant preconditioners for
Hermitian Toeplitz systems II": a circulant whose eigenvalues are the matrix's spectral density,
smoothed by a positive kernel. The log-determinant is from Durbin's (1960) recursion, "The fitting
of time-series models", and its gradient from Gohberg and Semencul's (1972) form of the inverse.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Complex, Float

from structops.linalg._numerics.norms import Map
from structops.operators._matrices.toeplitz import convolved, fft_size


def _spectrum(diagonals: Float[Array, " 2n-1"], size: int) -> Complex[Array, " _"]:
    """The eigenvalues of the circulant of this size onto which the diagonals wrap."""
    n = (len(diagonals) + 1) // 2
    lower = jnp.pad(diagonals[n - 1 :], (0, size - n))
    return jnp.fft.rfft(lower + jnp.pad(diagonals[: n - 1], (size - n + 1, 0)))


def product(diagonals: Float[Array, " 2n-1"]) -> Map:
    """The product with the matrix, whose own transform is taken once."""
    size = fft_size(len(diagonals))
    spectrum = _spectrum(diagonals, size)
    return lambda x: convolved(spectrum, x, size, slice(len(x)))


def preconditioner(diagonals: Float[Array, " 2n-1"], definite: bool) -> Map:
    """An approximate solve, which is positive `definite` if that is asked.

    Parzen's window keeps a definite matrix so. It also leaks far less than the triangle of
    T. Chan's circulant, which takes five times the steps for a smooth kernel with little noise.
    Diagonals that have died away need no window, and then nothing leaks.
    """
    n = (len(diagonals) + 1) // 2
    lag = jnp.abs(jnp.arange(1 - n, n, dtype=diagonals.dtype)) / n
    window = jnp.where(lag < 0.5, 1 - 6 * lag**2 * (1 - lag), 2 * (1 - lag) ** 3)
    size = fft_size(n)
    plain, tail = _spectrum(diagonals, size), jnp.sum(jnp.abs(diagonals), where=lag > 0.5)
    has_decayed = 10 * tail < jnp.min(jnp.abs(plain))
    values = jnp.where(has_decayed, plain, _spectrum(diagonals * window, size))
    floor = jnp.finfo(diagonals.dtype).eps * jnp.max(jnp.abs(values))
    values = jnp.where(jnp.abs(values) > floor, jnp.abs(values) if definite else values, floor)
    inverse = 1 / values
    return lambda x: convolved(inverse, x, size, slice(n))


def durbin(column: Float[Array, " n"]) -> tuple[Float[Array, ""], Float[Array, " n"]]:
    """The log-determinant of a symmetric matrix with a unit diagonal, and its inverse's column 0.

    The first is not finite unless the matrix is positive definite.
    """
    n = len(column)

    def step(state: tuple[Array, Array, Array], _: None) -> tuple[tuple[Array, ...], Array]:
        # The weights that predict a point from those before it, in both orders, and their error.
        forward, backward, error = state
        backward = jnp.pad(backward[:-1], (1, 0))
        reflection = -(column[: len(backward)] @ backward) / error
        error *= (1 - reflection) * (1 + reflection)
        return (forward + reflection * backward, backward + reflection * forward, error), reflection

    # Step k reads k entries, so the arrays grow in a few stages.
    one, reflections = jnp.ones(1, column.dtype), []
    forward, backward, error = one, one, one[0]
    for length in sorted({n * stage // 3 for stage in (1, 2, 3)} if n > 4096 else {n}):
        steps = length - len(forward)
        state = jnp.pad(forward, (0, steps)), jnp.pad(backward, (0, steps)), error
        (forward, backward, error), found = jax.lax.scan(step, state, length=steps)  # type: ignore[arg-type]
        reflections.append(found)
    falls = jnp.log1p(-(jnp.concatenate(reflections) ** 2))
    return falls @ jnp.arange(n - 1, 0, -1, dtype=column.dtype), forward * jnp.exp(-falls.sum())


def inverse_sums(first: Float[Array, " n"]) -> Float[Array, " n"]:
    """The sum along each lower diagonal of a symmetric matrix's inverse, from its `first` column.

    It is `Σⱼ (n - k - 2j) x[j] x[j + k] / x[0]` at lag k.
    """
    n, size = len(first), fft_size(2 * len(first) - 1)
    x, lag = first / first[0], jnp.arange(n, dtype=first.dtype)
    spectrum = jnp.fft.rfft(x, size)
    correlated = lambda y: jnp.fft.irfft(jnp.conj(jnp.fft.rfft(y, size)) * spectrum, size)[:n]
    return first[0] * ((n - lag) * correlated(x) - 2 * correlated(lag * x))
