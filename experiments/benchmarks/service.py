"""What `pyvil serve` adds to the backbone's own time.

OMP_NUM_THREADS=1 python experiments/benchmarks/service.py RUN IMAGES [--images N]

The service runs in a process of its own, on loopback. Its time is the wall time of the requests.
"""

import argparse
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import torch

import pyvil


def backbone_seconds(run, count, batch):
    pixels = torch.zeros(batch, 3, *[run.config["image_size"]] * 2, dtype=torch.uint8)
    started = time.perf_counter()
    with torch.no_grad():
        for _ in range(count // batch):
            run.model.backbone(pixels)
    return (time.perf_counter() - started) / count


def service_seconds(client, files, clients):
    def post(file):
        client.post("/predict", files={"image": file.read_bytes()}).raise_for_status()

    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(post, files))
    return (time.perf_counter() - started) / len(files)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    run = pyvil.load(given.run)
    files = sorted(file for file in given.folder.rglob("*") if file.is_file())[: given.images]
    command = [sys.executable, "-m", "pyvil", "serve", given.run, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = re.search(r"http://[\d.]+:\d+", server.stderr.readline())[0]
            client = httpx.Client(base_url=address, timeout=600, trust_env=False)
            print("clients,backbone (ms),service (ms),added (%)")
            for clients in (1, 8):
                times = [
                    (
                        backbone_seconds(run, len(files), clients),
                        service_seconds(client, files, clients),
                    )
                    for _ in range(given.repeats)
                ]
                alone, served = (1000 * min(each) for each in zip(*times))
                print(f"{clients},{alone:.0f},{served:.0f},{100 * (served / alone - 1):.0f}")
        finally:
            server.terminate()
