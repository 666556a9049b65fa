"""Expected costs of models that sample, with unbiased derivatives of every order.

A model is ordinary JAX code that calls `sample` and `add_cost`, inside `plate` and `scan` where it
repeats. `expectation` turns it into a function to differentiate, and `marginal` sums its finite
sites out exactly.

>>> import jax, jax.numpy as jnp
>>> from structops import stochastic as st
>>> @st.expectation
... def loss(logit, targets):
...     def one(target):
...         z = st.sample("z", st.Bernoulli(logits=logit), st.Score(n=10_000))
...         st.add_cost((z - target) ** 2)
...     st.plate("data", one)(targets)
>>> round(float(jax.grad(loss)(0.0, jnp.ones(4), key=jax.random.key(0))), 2)
-1.0
"""

from structops.stochastic._costs import add_cost, importance_bound, report
from structops.stochastic._describe import describe
from structops.stochastic._distributions.divergence import kl
from structops.stochastic._distributions.elementwise import Bernoulli, Categorical, Normal
from structops.stochastic._distributions.multivariate_normal import MultivariateNormal
from structops.stochastic._estimators.antithetic import ARM, DisARM
from structops.stochastic._estimators.base import Draw, Estimator, Outcomes
from structops.stochastic._estimators.finite import (
    Enumerate,
    SumAndSample,
    UnorderedSet,
    WithoutReplacement,
)
from structops.stochastic._estimators.monte_carlo import Importance, MovingAverage, Reparam, Score
from structops.stochastic._estimators.relaxed import LAX, REBAR, RELAX, GumbelSoftmax
from structops.stochastic._expectation import expectation, value_and_grads
from structops.stochastic._marginal import marginal, most_likely, sample_posterior
from structops.stochastic._plate import plate
from structops.stochastic._scan import scan
from structops.stochastic._simulate import simulate
from structops.stochastic._sites import gather, key, sample

__all__ = [
    "ARM",
    "LAX",
    "REBAR",
    "RELAX",
    "Bernoulli",
    "Categorical",
    "DisARM",
    "Draw",
    "Enumerate",
    "Estimator",
    "GumbelSoftmax",
    "Importance",
    "MovingAverage",
    "MultivariateNormal",
    "Normal",
    "Outcomes",
    "Reparam",
    "Score",
    "SumAndSample",
    "UnorderedSet",
    "WithoutReplacement",
    "add_cost",
    "describe",
    "expectation",
    "gather",
    "importance_bound",
    "key",
    "kl",
    "marginal",
    "most_likely",
    "plate",
    "report",
    "sample",
    "sample_posterior",
    "scan",
    "simulate",
    "value_and_grads",
]
