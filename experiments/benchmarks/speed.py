"""What the Bayesian parts cost, as ratios that are measured side by side.

python experiments/benchmarks/speed.py PACS [--device cuda] [--only vil,ptg] [--repeats 3]

The two sides of a ratio take turns to go first, after one turn to warm up. Run
it on a quiet machine.
"""

import argparse
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import timm
import torch
import transformers
from PIL import Image
from torch.distributions import Categorical, Normal, kl_divergence
from torchvision.transforms import v2

import pyvil
from pyvil.data.cache import cache_folder
from pyvil.methods.learner import Task
from pyvil.models import Pairs, categorical_invariance, gaussian_invariance
from pyvil.models.backbones.backbone import IMAGENET_MEAN, IMAGENET_STD
from pyvil.training.chains import build_method
from pyvil.training.config import Config
from pyvil.training.feed import Feed, training_entry
from pyvil.training.isolation import isolated, pick_device
from pyvil.training.loop import draw_batch
from pyvil.training.networks import new_learner, set_precision

RESNET, DINO = "resnet18.a1_in1k", "facebook/dinov2-small"


class Bench:
    def __init__(self, data, device, repeats):
        self.source, self.device, self.repeats = data, pick_device(device), repeats
        self.data = pyvil.load_data(data)
        self.sources = self.data[self.data.domains[:3]].sample(48)

    def race(self, *functions):
        """Seconds, as ``[function, repeat]``."""
        seconds = np.zeros((len(functions), self.repeats + 1))
        for repeat in range(self.repeats + 1):
            for index, function in list(enumerate(functions))[:: (-1) ** repeat]:
                started = time.perf_counter()
                function()
                if self.device.type == "cuda":
                    torch.cuda.synchronize()
                seconds[index, repeat] = time.perf_counter() - started
        return seconds[:, 1:]

    def stepper(self, method, **settings):
        """One step of a chain's last stage, from drawing its batch on, as the loop takes it."""
        defaults = {
            "backbone": RESNET,
            "finetune": "all",
            "batch_size": 32,
            "device": str(self.device),
        }
        config = Config.resolve({"method": method} | defaults | settings)
        data, learner = self.sources, new_learner(config, None, self.sources)
        set_precision(learner, "auto", "finetune")
        learner.backbone.set_memory_format(torch.channels_last)
        labels, domains = data.codes("label", data.classes), data.codes("domain", data.domains)
        for each in config.stages:
            stage = build_method(each, config, learner, Task(labels, domains, data.domains))
            stage.prepare()
        entry = training_entry(learner, stage.settings)
        feed, rng = Feed(learner, data, stage.settings, entry), np.random.default_rng(0)
        learner.model.backbone = learner.backbone.starting_at(entry)
        learner.model.train()
        return lambda: stage.step(draw_batch(stage, feed, rng), 1.0)

    def erm(self):
        network = timm.create_model(RESNET, pretrained=True, num_classes=7).to(self.device).eval()
        optimizer = torch.optim.Adam(network.parameters(), 1e-5)
        images, labels = (
            torch.randn(32, 3, 224, 224).to(self.device),
            torch.randint(7, (32,)).to(self.device),
        )

        def bare():
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(network(images), labels).backward()
            optimizer.step()

        plain, ours = self.race(bare, self.stepper("erm", cache_pixels=False))
        show(
            "ERM with decoding and augmentation / a bare step, images/s",
            plain / ours,
            f"{32 / np.median(ours):.1f} images/s",
        )

    def vil(self):
        papers = {"feature_dim": 512, "feature_draws": 10, "classifier_draws": 10}
        erm, vil, large = self.race(
            self.stepper("erm"), self.stepper("vil"), self.stepper("vil", **papers)
        )
        show("VIL step / ERM step, time", vil / erm)
        show("The same with 512 units and 10 x 10 draws", large / erm)

    def episodes(self):
        pairs, episodes = self.race(
            *(
                self.stepper("vil", batch_size=33, batches=kind)
                for kind in ("all-pairs", "episodes")
            )
        )
        show("All-pairs batches / episodes, labelled images/s", (33 / pairs) / (12 / episodes))

    def invariance(self):
        labels, domains = (
            torch.randint(65, (512,), device=self.device),
            torch.randint(3, (512,), device=self.device),
        )
        logits, mean, scale = (
            torch.rand(512, n, device=self.device).add(0.5).requires_grad_() for n in (65, 512, 512)
        )
        values = {}

        def linear():
            pairs = Pairs(labels, domains)
            values[linear] = categorical_invariance(logits, pairs) + gaussian_invariance(
                mean, scale**2, pairs
            )
            values[linear].backward()

        def pairwise(listed):
            same_class, same_domain = labels[:, None] == labels, domains[:, None] == domains
            weight = (same_class & ~same_domain) / (same_class & same_domain).sum(1)
            weight = weight / weight.sum(1, keepdim=True).clamp(min=1e-9)
            s, t = weight.nonzero().T if listed else ((slice(None), None), (None,))
            kl = kl_divergence(Categorical(logits=logits[s]), Categorical(logits=logits[t]))
            kl = kl + kl_divergence(Normal(mean[s], scale[s]), Normal(mean[t], scale[t])).mean(-1)
            values[listed] = (kl * (weight[s, t] if listed else weight)).sum() / weight.sum()
            values[listed].backward()

        fast, dense, listed = self.race(linear, lambda: pairwise(False), lambda: pairwise(True))
        gap = max(abs(value / values[linear] - 1).item() for value in values.values())
        show(
            "Invariance terms / a 512 x 512 tensor of pairs, speed",
            dense / fast,
            f"values within {gap:.0e}",
        )
        show("The same / a list of only the pairs that count", listed / fast)

    def ptg(self):
        erm, ptg = self.race(self.stepper("erm", batch_size=96), self.stepper("ptg", batch_size=96))
        show("PTG iteration / ERM step on the merged 96 images, time", ptg / erm)

    def memory(self):
        for backbone in (RESNET, "resnet50.a1_in1k"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                peak = pool.submit(ptg_peak, self.source, str(self.device), backbone).result()
            print(
                f"| PTG's peak memory, {backbone}, 3 x 32 images | {peak / 1e9:.1f} GB | |",
                flush=True,
            )

    def prediction(self):
        run = pyvil.train(
            self.sources, backbone=RESNET, steps=1, temperature="none", device=str(self.device)
        )
        paths = list(self.sources.table["path"])
        plain, ours = self.race(
            self.plain_loop(RESNET, paths), lambda: run.predict(paths, draws=100)
        )
        show(
            f"Prediction with 100 draws / a plain forward pass, {len(paths)} files, time",
            ours / plain,
        )

    def extractor(self, backbone, data, **settings):
        config = Config.resolve({"backbone": backbone, "device": str(self.device)} | settings)
        learner, settings = new_learner(config, None, data), config.settings
        learner.model.eval()

        def extract():
            shared = str(cache_folder())
            with tempfile.TemporaryDirectory() as os.environ["PYVIL_CACHE"]:
                Feed(learner, data, settings, "features")
            os.environ["PYVIL_CACHE"] = shared

        return extract

    def plain_loop(self, backbone, paths):
        if backbone == RESNET:
            network = timm.create_model(RESNET, pretrained=True, num_classes=0)
        else:
            network = transformers.AutoModel.from_pretrained(backbone)
        network.to(self.device).eval()
        steps = [
            v2.Resize((224, 224), Image.Resampling.BICUBIC),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
        ]
        transform = v2.Compose([*steps, v2.Normalize(IMAGENET_MEAN, IMAGENET_STD)])

        @torch.no_grad()
        def loop():
            for start in range(0, len(paths), 32):
                images = [
                    transform(Image.open(path).convert("RGB")) for path in paths[start : start + 32]
                ]
                network(torch.stack(images).to(self.device))

        return loop

    def features(self):
        plain, ours = self.race(
            self.plain_loop(RESNET, list(self.sources.table["path"])),
            self.extractor(RESNET, self.sources),
        )
        show(
            "Feature extraction / a plain timm loop, speed",
            plain / ours,
            f"{len(self.sources) / np.median(ours):.0f} images/s",
        )
        data = self.data.sample(8)
        sizes = (224, 182)
        plain, *ours = self.race(
            self.plain_loop(DINO, list(data.table["path"])),
            *(self.extractor(DINO, data, image_size=n) for n in sizes),
        )
        for size, seconds in zip(sizes, ours):
            show(
                f"DINOv2 at {size} px / a plain transformers loop, speed",
                plain / seconds,
                f"{len(data) / np.median(seconds):.1f} images/s",
            )

    def warm(self):
        sample = self.data.sample(8)
        one_pass = np.median(self.race(self.extractor(DINO, sample))) * len(self.data) / len(sample)
        self.fill_cache()
        train = ["train", self.source, "--device", str(self.device)]
        started = time.perf_counter()
        for domain in self.data.domains:
            with tempfile.TemporaryDirectory() as out:
                command(*train, "--holdout", domain, "--out", out)
        seconds = time.perf_counter() - started
        show(
            "A default run per domain from a warm cache / one extraction pass, time",
            [seconds / one_pass],
            f"{seconds:.0f} s; the pass, {one_pass:.0f} s, is scaled up from {len(sample)} images",
        )

    def fill_cache(self):
        pyvil.train(self.data, steps=1, temperature="none", device=str(self.device))

    def last(self):
        steppers = [
            self.stepper("erm", finetune=part, augment=kind)
            for kind in ("standard", "none")
            for part in ("all", "last")
        ]
        whole, last, whole_plain, last_cached = self.race(*steppers)
        show("Finetune last / all, images/s", whole / last)
        show("The same with --augment none, which caches the trunk", whole_plain / last_cached)

    def help(self):
        seconds = np.median(self.race(lambda: command("--help")))
        print(f"| pyvil --help | {seconds:.2f} s | |")


MEASURES = [
    "erm",
    "vil",
    "episodes",
    "invariance",
    "ptg",
    "memory",
    "prediction",
    "features",
    "warm",
    "last",
    "help",
]


def show(name, ratios, detail=""):
    spread = f" ({min(ratios):.3g} to {max(ratios):.3g})" if len(ratios) > 1 else ""
    print(f"| {name} | {np.median(ratios):.3g}x{spread} | {detail} |", flush=True)


def command(*arguments):
    subprocess.run([sys.executable, "-m", "pyvil", *arguments], check=True, capture_output=True)


def ptg_peak(data, device, backbone):
    """In a process of its own. The second iteration is the first with all of Adam's state."""
    with isolated():
        step = Bench(data, device, 1).stepper("ptg", backbone=backbone, batch_size=96)
        step(), step()
    if device.startswith("cuda"):
        return torch.cuda.max_memory_reserved()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default=",".join(MEASURES))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", pyvil.PyvilWarning)
    bench = Bench(arguments.data, arguments.device, arguments.repeats)
    print(f"{torch.get_num_threads()} threads, {bench.device}, torch {torch.__version__}\n")
    print("| Measure | Median (range) | |\n|---|---|---|")
    for measure in arguments.only.split(","):
        with isolated(), pyvil.quiet():
            getattr(bench, measure)()
