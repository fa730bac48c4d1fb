"""How long `pyvil train` takes from an empty cache, and how much memory.

python experiments/benchmarks/first_run.py DATA HOLDOUT

Run it on a quiet machine, once the backbones have been downloaded.
"""

import os
import subprocess
import sys
import tempfile
import time

OPTIONS = ["", "--finetune adapters", "--backbone facebook/dinov2-small", "--precision fp32"]


def cost(data, holdout, options):
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "pyvil", "train", data, "--holdout", holdout, "--quiet"]
        command += ["--out", f"{scratch}/run", *options.split()]
        started, environment = time.perf_counter(), os.environ | {"PYVIL_CACHE": f"{scratch}/cache"}
        process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"pyvil train {options} failed")
        return time.perf_counter() - started, usage.ru_maxrss / 1e6


if __name__ == "__main__":
    print("options,seconds,peak GB")
    for options in OPTIONS:
        seconds, memory = cost(*sys.argv[1:], options)
        print(f"{options},{seconds:.0f},{memory:.1f}", flush=True)
