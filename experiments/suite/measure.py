"""Hold out every site of every set in turn, and score pyvil beside its baselines.

python experiments/suite/measure.py SUITE RESULTS [--parts default erm ...] [--shard 0/2]
python experiments/suite/tables.py RESULTS

SUITE has a folder <site>/<class>/<image> for each set. RESULTS gets a file for each finished job,
so the same command resumes, and shards can run side by side. The part `baselines` needs skada.
"""

import argparse
import functools
import itertools
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from baselines import baselines, without_pooling
from tasks import rare_class, tinted_digits

import pyvil
from pyvil.files import write_bytes

SETS = ["cells", "glaucoma", "land_use", "waste", "cracks", "pacs-sample"]
LABELS = 30
#: Each is what `pyvil train` does with these options.
VARIANTS = {
    "erm": {"method": "erm", "temperature": "validation"},
    "discriminant": {"method": "discriminant"},
    "dinov2 alone": {"backbone": "facebook/dinov2-small", "image_size": 168},
    "convnext alone": {"backbone": "timm/convnext_tiny.fb_in22k", "image_size": 168},
    "without views": {"views": 0},
    "without the posterior": {"guide": "point"},
    "without the invariance terms": {"psi_share": 0, "phi_share": 0},
}
PAIR = "facebook/dinov2-small,timm/convnext_tiny.fb_in22k"
BACKBONES = [
    "facebook/dinov2-small",
    "facebook/dinov2-base",
    "facebook/dinov2-with-registers-small",
    "google/siglip-base-patch16-224",
    "google/vit-base-patch16-224",
    "timm/convnext_tiny.fb_in22k",
    "timm/resnet50.a1_in1k",
    "timm/resnet18.a1_in1k",
    PAIR,
    f"{PAIR},google/siglip-base-patch16-224",
]
#: Of each site, when backbones are compared, or when a site gives few images.
SAMPLED = 40


def row(variant, prediction, **more):
    metrics = prediction.metrics()
    scores = {name: metrics[name] for name in ("n", "accuracy", "nll", "ece", "epistemic")}
    return {"variant": variant} | scores | more


def hidden(site):
    return site.with_labels("")


def default(data, site, seed, **options):
    """The default run as it is, and adapted to what the site can give."""
    started = time.process_time()
    run, images = pyvil.train(data, holdout=site, seed=seed, **options), data[site]
    seconds = time.process_time() - started
    yield row("default", run.predictions[site], seconds=seconds, **run.forecast.range)
    yield row("adapted", pyvil.adapt(run, hidden(images)).predictions)

    mix = images.counts().reindex(columns=run.classes, fill_value=0).iloc[0]
    yield row("adapted, with the mix", pyvil.adapt(run, hidden(images), class_mix=mix).predictions)
    picks = pyvil.suggest(run, hidden(images), images=LABELS).drop(columns="label")
    picks = picks.merge(images.table[["path", "label"]])
    yield row("adapted, with labels", pyvil.adapt(run, hidden(images), picks).predictions)

    few = images.sample(SAMPLED)
    yield row("few images", run.predict(few))
    yield row("few images, adapted", pyvil.adapt(run, hidden(few)).predictions)

    rng = np.random.default_rng(seed)
    for name in images.classes:
        is_major = (images.table["label"] == name).to_numpy()
        major = rng.permutation(np.flatnonzero(is_major))[:180]
        minor = rng.permutation(np.flatnonzero(~is_major))[: round(len(major) / 9)]
        if len(major) >= 27:
            part = images.select(np.r_[major, minor])
            adapted = pyvil.adapt(run, hidden(part)).predictions
            everything = run.predictions[site]
            before = everything.select(everything.images["digest"].isin(adapted.images["digest"]))
            yield row("one class", before)
            yield row("one class, adapted", adapted)


def two_sites(data, site, seed, **options):
    """This site and the next are held out, and given as one."""
    both = [site, data.domains[data.domains.index(site) - 1]]
    run = pyvil.train(data, holdout=both, seed=seed, **options)
    mixed = pyvil.Data(data[both].table.assign(domain="both").astype(object))
    yield row("two sites", run.predict(mixed))
    yield row("two sites, adapted", pyvil.adapt(run, hidden(mixed)).predictions)


def variant(name, data, site, seed, **options):
    run = pyvil.train(data, holdout=site, seed=seed, **options | VARIANTS[name])
    yield row(name, run.predictions[site])


def backbone(name, data, site, seed, **options):
    options |= {"backbone": name, "views": 0}
    run = pyvil.train(data.sample(SAMPLED), "discriminant", site, **options)
    yield row(name, run.predictions[site])


def rare(rate, source, seed, **options):
    data, own = rare_class(source(), rate, seed)
    run = pyvil.train(data, holdout="test", seed=seed, **own or options)
    adapted = pyvil.adapt(run, hidden(data["test"]))
    for name, found in [("rare", run.predictions["test"]), ("rare, adapted", adapted.predictions)]:
        ratio = found.probs[:, 1].mean() / found.labels.float().mean()
        yield row(name, found, ratio=ratio.item())


def tint(seed):
    data, options = tinted_digits(seed)
    for name, own in {"default": {}, **VARIANTS}.items():
        if "backbone" not in own:
            run = pyvil.train(data, holdout="test", seed=seed, **options, **own)
            yield row(name, run.predictions["test"])


def jobs(suite, seeds, sets=SETS, **options):
    """Each job's part, set, site and seed, and the function that yields its rows."""
    load = functools.cache(lambda name: pyvil.load_data(suite / name))
    for seed, name in itertools.product(range(seeds), sets):
        parts = {"default": default, "baselines": baselines, "combined": without_pooling}
        parts |= {each: functools.partial(variant, each) for each in VARIANTS}
        if len(load(name).domains) > 3:  # Two sources must be left.
            parts["two sites"] = two_sites
        if name == "pacs-sample":  # It is only checked against the baselines.
            parts = {part: each for part, each in parts.items() if not part.startswith("without")}
        if not seed:
            parts |= {each: functools.partial(backbone, each) for each in BACKBONES}
        for site, (part, measure) in itertools.product(load(name).domains, parts.items()):
            job = functools.partial(measure, load(name), site, seed, **options)
            yield (part, name, site, seed), job
    for seed in range(seeds):
        yield ("tint", "tinted digits", "test", seed), functools.partial(tint, seed)
        sources = {"eights": lambda: None, "monocytes": lambda: load("cells")}
        for (name, source), rate in itertools.product(sources.items(), (0.02, 0.05, 0.1)):
            yield ("rare", name, rate, seed), functools.partial(rare, rate, source, seed, **options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument(
        "--parts", nargs="+", help="default, baselines, combined, tint, rare, variants or backbones"
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--sets", default=",".join(SETS))
    parser.add_argument("--precision", default="auto", help="bf16 adapts and predicts in it too")
    parser.add_argument("--shard", default="0/1", help="this process's number, and how many run")
    given = parser.parse_args()
    shard, shards = map(int, given.shard.split("/"))
    warnings.simplefilter("ignore", pyvil.PyvilWarning)
    options = {} if given.precision == "auto" else {"precision": given.precision}
    wanted = [
        job
        for job in jobs(given.suite, given.seeds, given.sets.split(","), **options)
        if not given.parts or job[0][0] in given.parts
    ]
    for key, measure in wanted[shard::shards]:
        file = given.results / ("_".join(map(str, key)).replace("/", "+") + ".csv")
        if not file.exists():
            with pyvil.quiet():
                rows = pd.DataFrame(measure()).assign(**dict(zip(["set", "site", "seed"], key[1:])))
            write_bytes(file, rows.to_csv(index=False, float_format="%.5g").encode())
