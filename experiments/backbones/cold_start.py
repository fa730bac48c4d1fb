"""`pyvil predict` of one image in a fresh process, for two checkouts of pyvil by turns.

python experiments/backbones/cold_start.py IMAGE CHECKOUT RUN [CHECKOUT RUN]...
"""

import os
import statistics
import subprocess
import sys


def cpu_seconds(image, checkout, run):
    before = os.times()
    command = [sys.executable, "-P", "-m", "pyvil", "predict", run, image]
    environment = os.environ | {"PYTHONPATH": checkout, "OMP_NUM_THREADS": "1"}
    subprocess.run(command, env=environment, capture_output=True, check=True)
    after = os.times()
    return sum(after[2:4]) - sum(before[2:4])


if __name__ == "__main__":
    image, *rest = sys.argv[1:]
    pairs = list(zip(rest[::2], rest[1::2]))
    turns = [[cpu_seconds(image, *pair) for pair in pairs] for _ in range(3)]
    for (checkout, _), seconds in zip(pairs, zip(*turns)):
        spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
        print(f"{checkout}: {statistics.median(seconds):.2f} s ({spread})")
