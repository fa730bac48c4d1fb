"""The README's figure.

python experiments/results/figure.py RUN docs/calibration.png
"""

import sys

import matplotlib.pyplot as plt

import pyvil

predictions = pyvil.load(sys.argv[1]).predictions
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4.2), layout="constrained")
pyvil.plots.reliability(predictions, ax=left)
pyvil.plots.risk_coverage(predictions, ax=right)
figure.savefig(sys.argv[2], dpi=110)
