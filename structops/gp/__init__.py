"""Gaussian processes and latent Gaussian models, on whatever route their structure gives."""

from structops.gp._laplace.fit import laplace
from structops.gp._posterior import Posterior
from structops.gp._process import GaussianProcess

__all__ = ["GaussianProcess", "Posterior", "laplace"]
