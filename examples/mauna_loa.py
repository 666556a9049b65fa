"""Fit a Gaussian process to the Mauna Loa CO₂ record, and plot its forecast.

The record is C. D. Keeling and T. P. Whorf's, of the Scripps Institution of Oceanography, as it
ships with statsmodels. The last six years are held out, to check the forecast against.

Usage: python examples/mauna_loa.py [plot.png]
"""

import pathlib
import sys

import numpy as np
from matplotlib.figure import Figure
from statsmodels.datasets import co2

import structops as so
from structops.kernels import RBF, Matern32, Periodic

YEAR = 365.25  # Dates count days.


def main(path="build/mauna_loa.png"):
    record = co2.load_pandas().data["co2"].resample("MS").mean()
    seen, held_out = record[:"1995"], record["1996":]

    # A smooth rise, a yearly cycle whose shape drifts, and the weather.
    k = RBF() + RBF() * Periodic(period=YEAR) + Matern32()
    fitted = so.gp.fit(k, seen.index, seen, fixed="period")
    print(fitted)

    errors = fitted.predict(held_out.index)[0] - held_out
    print(f"RMSE on the held-out years, 1996 to 2001: {np.sqrt(np.mean(errors**2)):.2f} ppm")

    figure = Figure(figsize=(9, 4.5), layout="constrained")
    ax = so.plot(fitted, ax=figure.subplots(), new=["2020-01-01"])
    ax.plot(held_out.index, held_out, "r.", markersize=2, label="held out")
    ax.set(ylabel="CO₂ (ppm)", title="CO₂ at Mauna Loa")
    ax.legend(loc="upper left")
    pathlib.Path(path).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)
    print(f"Saved {path}")


if __name__ == "__main__":
    main(*sys.argv[1:])
