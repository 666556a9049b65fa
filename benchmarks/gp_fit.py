"""From the Mauna Loa data frame to a plotted band, in a fresh process, with compiling.

The record is C. D. Keeling and T. P. Whorf's, as it ships with statsmodels. Each fit is checked
against the restricted likelihood from SciPy's dense Cholesky.
"""

import io
import subprocess
import sys
import time

KERNELS = ["Matern52()", "Matern32() + Matern32() * Cosine()"]


def restricted_likelihood(fitted, days, y):
    import jax
    import numpy as np
    import scipy.linalg

    with jax.enable_x64(True):
        lags = jax.vmap(lambda lag: fitted.kernel(lag, 0.0))(np.arange(days[-1] + 1.0))
    a = np.asarray(lags)[abs(days[:, None] - days)] + fitted.noise * np.eye(len(y))
    lower = scipy.linalg.cholesky(a, lower=True)
    h, y = scipy.linalg.solve_triangular(lower, np.c_[np.ones(len(y)), y], lower=True).T
    logdet = 2 * np.log(np.diag(lower)).sum() + np.log(h @ h)
    return -(y @ y - (h @ y) ** 2 / (h @ h) + logdet + (len(y) - 1) * np.log(2 * np.pi)) / 2


def one(kernel):
    times = [time.perf_counter()]
    import matplotlib.pyplot as plt
    from statsmodels.datasets import co2

    import structops as so

    plt.switch_backend("agg")
    k = eval(kernel, vars(so.kernels))
    times.append(time.perf_counter())
    frame = co2.load_pandas().data
    fitted = so.gp.fit(k, frame.index, frame["co2"], progress=False)
    times.append(time.perf_counter())
    so.plot(fitted).figure.savefig(io.BytesIO())
    times.append(time.perf_counter())

    seen = frame["co2"].dropna()
    days = (seen.index - seen.index[0]).days.to_numpy()
    assert abs(restricted_likelihood(fitted, days, seen.to_numpy()) - fitted.log_prob) < 1e-3
    start, ready, found, drawn = times
    print(
        f"{kernel}: fit {found - ready:.1f} s, plot {drawn - found:.1f} s, together "
        f"{drawn - ready:.1f} s, after {ready - start:.1f} s of imports; "
        f"log_prob {fitted.log_prob:.3f}"
    )


if __name__ == "__main__":
    if len(sys.argv) > 1:
        one(sys.argv[1])
    else:
        for kernel in KERNELS:
            subprocess.run([sys.executable, __file__, kernel], check=True)
