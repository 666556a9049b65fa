"""Gaussian processes and latent Gaussian models, on whatever route their structure gives."""

from structops.gp._fit.fit import fit
from structops.gp._fit.fitted import Fitted
from structops.gp._laplace.fit import laplace
from structops.gp._posterior import Posterior
from structops.gp._process import GaussianProcess

__all__ = ["Fitted", "GaussianProcess", "Posterior", "fit", "laplace"]
