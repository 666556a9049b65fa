"""Gaussian processes and latent Gaussian models, on whatever route their structure gives."""

from structops.gp._laplace.fit import Laplace, laplace
from structops.gp._laplace.process import LaplacePosterior
from structops.gp._posterior import Posterior
from structops.gp._process import GaussianProcess

__all__ = ["GaussianProcess", "Laplace", "LaplacePosterior", "Posterior", "laplace"]
