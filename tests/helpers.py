"""Small data sets and shortcuts that the tests share."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pydicom
import pytest
import torch
from PIL import Image

import pyvil

ROOT = Path(__file__).parents[1]
DOMAINS = ("art", "photo", "print", "sketch")
CLASSES = ("bars", "dots", "rows")
TINY = {
    "backbone": "small-cnn",
    "image_size": 16,
    "steps": 30,
    "batch_size": 18,
    "feature_dim": 16,
    "validations": 2,
}
PYVIL = [sys.executable, "-m", "pyvil"]

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")


def shared(name):
    """Third-party data, from the folder that PYVIL_TEST_DATA names."""
    path = Path(os.environ.get("PYVIL_TEST_DATA", ROOT / "data"), name.removeprefix("data/"))
    if not path.exists():
        pytest.skip(f"PYVIL_TEST_DATA names no folder that holds {path.name}")
    return path


def tiny_committee(folder):
    """The name of a transformer and a ConvNeXt for 16 px, which it saves in the folder."""
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 4, "num_attention_heads": 2, "patch_size": 4}
    vit = transformers.ViTConfig(
        image_size=16, intermediate_size=24, initializer_range=0.2, **sizes
    )
    stages = {"num_stages": 3, "hidden_sizes": [4, 10, 12], "depths": [1, 1, 2], "patch_size": 2}
    cnn = transformers.ConvNextConfig(layer_scale_init_value=1.0, initializer_range=0.2, **stages)
    transformers.ViTModel(vit).save_pretrained(folder / "vit")
    transformers.ConvNextModel(cnn).save_pretrained(folder / "cnn")
    return f"{folder / 'vit'},{folder / 'cnn'}"


def snapshot(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and file.name != ".lock")
    return {file: file.read_bytes() for file in files}


def flags(**settings):
    return [
        text for n, value in settings.items() for text in (f"--{n.replace('_', '-')}", str(value))
    ]


def picture(label, domain, rng):
    """A noisy pattern that shows the class, in a tint that shows the domain."""
    y, x = np.mgrid[:16, :16] // 2
    pattern = [x % 2, (x + y) % 2, y % 2][label % 3]
    pixels = (
        40
        + 120 * pattern[..., None]
        + np.roll([50, 20, 0], domain)
        + rng.normal(0, 25, (16, 16, 3))
    )
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def write_tree(root, domains=DOMAINS, classes=CLASSES, count=10, seed=0):
    rng = np.random.default_rng(seed)
    for d, domain in enumerate(domains):
        for c, name in enumerate(classes):
            (root / domain / name).mkdir(parents=True, exist_ok=True)
            for index in range(count):
                picture(c, d, rng).save(root / domain / name / f"{index}.png")
    return root


def write_dicom(path, values, colours="MONOCHROME2", **tags):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID, dataset.SOPInstanceUID = pydicom.uid.CTImageStorage, "1.2.3"
    dataset.set_pixel_data(
        values, colours, min(12, 8 * values.itemsize), generate_instance_uid=False
    )
    dataset.update(tags)
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def feature_data(count=60, classes=3, width=8, domains="abcd", seed=0):
    rng = np.random.default_rng(seed)
    centres, labels = rng.normal(0, 1.2, (classes, width)), np.arange(count) % classes
    return pyvil.load_data(
        {
            d: (
                centres[labels] + rng.normal(0, 0.5, width) + rng.normal(0, 1, (count, width)),
                labels,
            )
            for d in domains
        }
    )


def weights_of(run):
    guides = {"guide": run.guide, **run.domain_guides}
    return run.model.state_dict() | {
        f"{name}/{key}": value
        for name, guide in guides.items()
        for key, value in guide.state_dict().items()
    }


def assert_same_weights(first, second):
    torch.testing.assert_close(weights_of(first), weights_of(second), rtol=0, atol=0)


def train_in_this_process(monkeypatch):
    """Spare a sweep the starting of workers."""
    monkeypatch.setattr("pyvil.sweeps.launch.execute", lambda runs, worker, *_: worker(runs))


def start(*arguments):
    command = [*PYVIL, *map(str, arguments)]
    # A shell starts background jobs, such as these tests may be, with Ctrl-C ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.005)


def chromium(profile, *arguments):
    if not (browser := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    quiet = ["background-networking", "component-update", "gpu", "quic", "sync"]
    command = [browser, "--headless", "--no-first-run", f"--user-data-dir={profile / 'profile'}"]
    command += [f"--disable-{feature}" for feature in quiet] + ["--no-sandbox"] * (
        os.geteuid() == 0
    )
    return subprocess.run(
        [*command, *arguments], capture_output=True, text=True, check=True, timeout=180
    ).stdout
