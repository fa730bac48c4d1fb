"""`pyvil extract` with one worker and with two, each from an empty cache, on a quiet machine.

python experiments/benchmarks/extraction.py IMAGES
"""

import os
import subprocess
import sys
import tempfile
import time


def seconds(images, workers):
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "pyvil", "extract", images, "--workers", str(workers)]
        command += ["--backbone", "facebook/dinov2-small"]
        started = time.perf_counter()
        subprocess.run(command, env=os.environ | {"PYVIL_CACHE": cache}, check=True)
        return time.perf_counter() - started


if __name__ == "__main__":
    one, two = (seconds(sys.argv[1], workers) for workers in (1, 2))
    print(f"One worker: {one:.0f} s. Two workers: {two:.0f} s, or {one / two:.2f} times as fast.")
