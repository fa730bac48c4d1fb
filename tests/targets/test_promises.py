"""What is claimed for every target, over made-up sites that differ in look and in mix."""

import functools
import itertools

import numpy as np
import pandas as pd
import pytest

import pyvil

pytestmark = pytest.mark.filterwarnings("ignore::pyvil.PyvilWarning")
ASKED = {"grades": list("0123"), "findings": ["road"], "bags": "scan"}
#: How common the finding or the illness is at each new site. At the sources it is about 0.4.
RATES = (0.15, 0.4, 0.65)


def site(kind, name, count, rate):
    rng = np.random.default_rng([*map(ord, name), int(100 * rate)])
    x, has = 0.5 * rng.normal(size=16) + rng.normal(size=(count, 16)), rng.random(count) < rate
    if kind == "grades":
        severity = 1.3 * rng.normal(size=count) + 2 * (rate - 0.4)
        x[:, :4] += 0.8 * severity[:, None]
        cells = {"label": np.searchsorted([-1, 0, 1], severity).astype(str)}
    elif kind == "findings":
        x[:, :4] += 1.4 * has[:, None]
        cells = {"road": has}
    else:
        x = x.repeat(2, 0) * 0.7 + 0.7 * rng.normal(size=(2 * count, 16))
        x[::2, :4] += 1.8 * has[:, None]
        names = [f"{name}{n // 2}" for n in range(2 * count)]
        cells = {"label": np.where(has, "ill", "clear").repeat(2), "scan": names}
    return pd.DataFrame({"x": list(x), "domain": name} | cells)


@functools.cache
def trained(kind):
    sources = pd.concat(site(kind, name, 120, rate) for name, rate in zip("abc", (0.3, 0.4, 0.5)))
    return pyvil.train(sources, "discriminant", **{kind: ASKED[kind]})


@pytest.mark.slow
@pytest.mark.parametrize("kind", ASKED)
def test_adapting_does_no_harm_and_thirty_labels_help(kind):
    run, losses, size = trained(kind), [], 1 + (kind == "bags")
    for name, rate in itertools.product("de", RATES):
        table = site(kind, name, 330, rate)
        labelled, rest = table[: 30 * size], table[30 * size :]
        images = rest.filter(["x", "scan"])
        runs = run, pyvil.adapt(run, images), pyvil.adapt(run, images, labelled)
        losses.append([each.predict(rest).metrics()["nll"] for each in runs])
    unadapted, without_labels, with_labels = np.mean(losses, 0)
    assert with_labels < without_labels <= unadapted


@pytest.mark.parametrize("kind", ASKED)
def test_the_promises_hold_on_further_cases(kind):
    """Each calibration is on other labels. One in ten may miss what it promises."""
    size, table = 1 + (kind == "bags"), site(kind, "e", 2000, 0.4)
    (run,) = trained(kind).questions.values()
    positive = run.classes[-2 if kind == "grades" else -1]
    rest, found = run.predict(table[1000 * size :]), []
    for part in np.split(np.arange(1000 * size), 8):
        fitted = pyvil.calibrate(
            run, table.iloc[part], positive=positive, sensitivity=0.8, refer_all=True
        )
        own = fitted.calibration
        found.append(rest.with_calibration(own).metrics() | {"max_error": own.max_error})
    found = pd.DataFrame(found)
    assert found["set_coverage"].mean() > 0.89
    assert (found["sensitivity"] < 0.8).sum() <= 2
    assert (found["error_when_kept"] > found["max_error"]).sum() <= 2


def test_a_kappa_is_seldom_proved_that_is_not_there():
    rng, target = np.random.default_rng(0), pyvil.analysis.Grades(list("01234"))
    labels = rng.choice(5, 9000, p=[0.7, 0.1, 0.1, 0.05, 0.05])
    probs = np.eye(5)[np.where(rng.random(9000) < 0.6, labels, rng.permutation(labels))]
    truth = target.metrics(probs, labels)["kappa"]
    samples = zip(np.split(probs[:2400], 60), np.split(labels[:2400], 60))
    lows = [target.intervals(*each, np.full(40, ""))["kappa"][0] for each in samples]
    assert np.mean(np.array(lows) > truth) <= 0.05
