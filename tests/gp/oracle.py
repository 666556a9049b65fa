"""The textbook's equations for a Gaussian process, dense and in float64."""

from typing import NamedTuple

import numpy as np
import scipy.spatial

import structops as so


def distances(a, b):
    columns = lambda x: np.asarray(x, float).reshape(len(x), np.prod(np.shape(x)[1:], dtype=int))
    return scipy.spatial.distance.cdist(columns(a), columns(b))


def matern(a, b):
    r = np.sqrt(3) * distances(a, b) / 0.75
    return 1.5 * (1 + r) * np.exp(-r)


def linear(a, b):
    return (
        0.125
        * np.asarray(a, float).reshape(len(a), -1)
        @ np.asarray(b, float).reshape(len(b), -1).T
    )


# Each kernel beside its formula. Its numbers are exact in float32.
MATERN = so.kernels.Matern32(0.75, 1.5), matern
RBF = so.kernels.RBF(0.75), lambda a, b: np.exp(-((distances(a, b) / 0.75) ** 2) / 2)
LINEAR = so.kernels.Linear(0.125) + 2.0, lambda a, b: linear(a, b) + 2
TREND = MATERN[0] + so.kernels.Linear(0.125), lambda a, b: matern(a, b) + linear(a, b)


class Exact(NamedTuple):
    log_prob: float
    mean: np.ndarray
    covariance: np.ndarray

    @property
    def variance(self):
        return self.covariance.diagonal()


def noisy(formula, x, noise):
    a = formula(x, x)
    return a + np.diag(np.broadcast_to(noise, len(a)))


def exact(formula, x, noise, y, new, mean=0.0):
    a, cross, centred = noisy(formula, x, noise), formula(x, new), np.asarray(y, float) - mean
    weights = np.linalg.solve(a, centred)
    log_prob = -(centred @ weights + np.linalg.slogdet(2 * np.pi * a)[1]) / 2
    covariance = formula(new, new) - cross.T @ np.linalg.solve(a, cross)
    return Exact(log_prob, mean + cross.T @ weights, covariance)


class Kriged(NamedTuple):
    log_prob: float
    mean: np.ndarray
    covariance: np.ndarray
    coefficients: np.ndarray
    their_covariance: np.ndarray


def kriged(formula, features, x, noise, y, new):
    """Universal kriging from its bordered system, and the restricted likelihood."""
    a, h, y = noisy(formula, x, noise), features(x), np.asarray(y, float)
    (n, p), cross = h.shape, np.vstack([formula(x, new), features(new).T])
    system = np.block([[a, h], [h.T, np.zeros((p, p))]])
    inverse = np.linalg.inv(system)
    solved = np.linalg.solve(system, np.append(y, np.zeros(p)))
    criterion = y @ solved[:n] + np.linalg.slogdet(system)[1] + (n - p) * np.log(2 * np.pi)
    covariance = formula(new, new) - cross.T @ np.linalg.solve(system, cross)
    return Kriged(-criterion / 2, cross.T @ solved, covariance, solved[n:], -inverse[n:, n:])


def left_out(formula, x, noise, y, indices, mean=0.0):
    """The mean and the variance of some targets, by conditioning on the others."""
    noise, found = np.broadcast_to(noise, len(y)), []
    for i in indices:
        rest = np.arange(len(y)) != i
        one = exact(formula, x[rest], noise[rest], y[rest], x[[i]], mean)
        found.append((one.mean[0], one.variance[0] + noise[i]))
    return np.array(found).T


def assert_distributed(draws, mean, covariance):
    """The rows of `draws` have these first two moments, within six standard errors."""
    count, sd = len(draws), np.sqrt(covariance.diagonal())
    scaled = (np.asarray(draws, float) - mean) / sd
    assert np.abs(scaled.mean(0)).max() < 6 / np.sqrt(count)
    errors = scaled.T @ scaled / count - covariance / np.outer(sd, sd)
    assert np.abs(errors).max() < 6 * np.sqrt(2 / count)
