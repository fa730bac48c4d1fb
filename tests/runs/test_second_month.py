"""A site after its first week: more labels, corrections, audits and a new class."""

import json
import re
import runpy

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ROOT
from release import store_v2

import pyvil
from pyvil.analysis.verdict import Verdict
from pyvil.runs import site_memory

pytestmark = pytest.mark.filterwarnings("ignore::pyvil.PyvilWarning")
CENTRES, OFFSETS = np.random.default_rng(0).normal(size=(2, 4, 24)) * [[[0.5]], [[0.3]]]


def week(seed, count, classes=(0, 1, 2), spread=1.0, at_site=True, **columns):
    rng, labels = np.random.default_rng(seed), np.resize(classes, count)
    x = (CENTRES + at_site * (0.5 + OFFSETS))[labels] + spread * rng.normal(size=(count, 24))
    return pd.DataFrame({"v": list(x.astype("f4")), "label": [f"c{n}" for n in labels], **columns})


def vectors(table):
    return np.stack(table["v"])


def accuracy(run, table):
    return np.mean(np.array(run.predict(vectors(table)).predicted) == table["label"])


def same(first, second):
    later = vectors(week(99, 50))
    torch.testing.assert_close(first.predict(later).probs, second.predict(later).probs)


@pytest.fixture(scope="module")
def run():
    sources = week(1, 360, at_site=False, domain=np.repeat(list("pqr"), 120))
    return pyvil.train(sources, steps=40)


@pytest.fixture(scope="module")
def local(run):
    return pyvil.adapt(run, week(2, 120, domain="north"))


@pytest.fixture(scope="module")
def shipped(local):
    return pyvil.calibrate(local, week(3, 500, spread=1.5, domain="north"), max_error=0.1)


def only(run, batch, referred):
    is_referred = run.predict(vectors(batch)).referred.numpy()
    return batch.assign(label=batch["label"].where(is_referred == referred, ""))


def test_weeks_add_up_to_the_run_that_all_at_once_gives(run, tmp_path):
    first = week(4, 60, group=[f"p{n // 2}" for n in range(60)]).assign(label=["c0", "", ""] * 20)
    second = week(5, 12, group=[f"p{n}" for n in range(12)])
    pyvil.adapt(run, first, out=tmp_path)
    stepwise, at_once = pyvil.adapt(tmp_path, second), pyvil.adapt(run, first, second)
    again = pyvil.adapt(stepwise, second, first)
    for each in (stepwise, again):
        same(each, at_once)
        assert (each.adaptation.images, each.adaptation.labels) == (72, 32)
        assert each.adaptation.score == at_once.adaptation.score
    assert not re.search(r'"p\d', (tmp_path / "site_memory.json").read_text())


def test_a_corrected_label_replaces_the_old_and_a_blank_forgets_nothing(run, local):
    right = week(2, 120, domain="north")
    mistaken = pyvil.adapt(run, right.assign(label=["c2"] * 9 + list(right["label"][9:])))
    same(pyvil.adapt(mistaken, right[:9], right[9:20].assign(label="")), local)


def test_afresh_forgets_the_site_and_frees_its_labels(run, local):
    afresh = pyvil.adapt(local, week(5, 40).assign(label=""), afresh=True)
    same(afresh, pyvil.adapt(run, week(5, 40).assign(label="")))
    assert pyvil.check(afresh, week(2, 120)).labels == 120


def test_a_stated_mix_is_kept_and_may_come_later(run):
    images, mix = week(6, 40).assign(label=""), "c0=8,c1=1,c2=1"
    together = pyvil.adapt(run, images, class_mix=mix)
    same(pyvil.adapt(pyvil.adapt(run, class_mix=mix), images), together)
    same(pyvil.adapt(pyvil.adapt(run, images), class_mix=mix), together)


def test_what_a_run_keeps_is_bounded_and_holds_on_to_a_rare_class(run, monkeypatch):
    monkeypatch.setattr(site_memory, "MOST_UNLABELLED", 30)
    monkeypatch.setattr(site_memory, "MOST_LABELLED", 110)
    run = pyvil.adapt(run, week(7, 4, classes=[2]))
    for seed in (8, 9):
        run = pyvil.adapt(
            run, week(seed, 100, classes=[0, 1]), week(-seed + 30, 50).assign(label="")
        )
    kept = run.predictor.memory.images["label"].value_counts()
    assert (kept[""], kept["c2"], kept.sum()) == (30, 4, 140)


def test_a_run_that_kept_nothing_is_not_made_worse_in_silence():
    old, site = ROOT / "tests/stored/v2/adapted", store_v2.data()["d"]
    with pytest.raises(pyvil.PyvilError, match="did not keep them"):
        pyvil.adapt(old, site.select(range(3)))
    assert pyvil.adapt(old, site.select(range(3)), afresh=True).adaptation.labels == 3


@pytest.mark.parametrize("with_batch", [True, False])
def test_corrections_teach_and_prove_nothing(shipped, with_batch):
    given = only(shipped, week(10, 400, spread=1.5), referred=True)
    given = given if with_batch else given[given["label"] != ""]
    verdict = pyvil.check(shipped, given, min_accuracy=0.75)
    assert (verdict.verdict, verdict.accuracy["basis"], verdict.audit) == (
        "unproven",
        "sources",
        None,
    )
    with pytest.raises(pyvil.PyvilError, match="referrals"):
        pyvil.calibrate(shipped, given)
    taught = pyvil.adapt(shipped, given).adaptation
    assert taught.chosen == (given["label"] != "").sum() > 20 and taught.score["n"] == 120


def test_random_labels_are_not_taken_for_corrections(shipped):
    for seed in range(20, 30):
        batch = week(seed, 200, spread=1.5)
        sample = batch.assign(label=batch["label"].where(batch.index < 80, ""))
        assert pyvil.check(shipped, sample).labels == 80


def test_an_audit_gives_the_error_among_answers_and_no_accuracy(shipped):
    batch = week(11, 400, spread=1.5)
    prediction = shipped.predict(vectors(batch))
    wrong = (np.array(prediction.predicted) != batch["label"])[~prediction.referred.numpy()]
    verdict = pyvil.check(shipped, only(shipped, batch, referred=False), min_accuracy=0.7)
    assert (verdict.audit.n, verdict.audit.error) == (len(wrong), pytest.approx(wrong.mean()))
    assert (verdict.verdict, verdict.accuracy["basis"]) == ("unproven", "sources")
    assert pyvil.check(shipped, batch).audit == verdict.audit


def test_a_broken_promise_is_not_ready(shipped):
    batch = week(12, 300, spread=1.5)
    batch.loc[:59, "label"] = np.roll(batch["label"][:60], 1)
    verdict = pyvil.check(shipped, batch, min_accuracy=0.5)
    assert verdict.accuracy["low"] > 0.5 and verdict.audit.promise == "broken"
    assert verdict.verdict == "not-ready"


def test_suggest_adds_the_referred_and_keeps_the_sample_whole(shipped):
    batch = week(13, 150, spread=1.5).assign(label="")
    referred = set(np.flatnonzero(shipped.predict(batch).referred).astype(str))
    table = pyvil.suggest(shipped, batch, images=0, referred=True, random=40)
    drawn = table.groupby("drawn")["path"].agg(set)
    assert len(drawn["random"]) == 40 and drawn["random"] & referred
    assert drawn["referred"] == referred - drawn["random"]
    corrected = only(shipped, week(13, 150, spread=1.5), referred=True)
    assert set(pyvil.suggest(shipped, corrected, images=0, random=9)["drawn"]) == {"answered"}


def verdict_on(right, groups, least):
    labels = np.arange(len(right)) % 2
    sample = pyvil.Prediction.from_probabilities(
        np.eye(2)[np.where(right, labels, 1 - labels)], labels
    )
    if groups is not None:
        sample.images["group"] = groups
    return Verdict.from_labels(sample, least)


def test_the_advice_settles_a_good_run_and_gives_up_on_a_marginal_one():
    hopeful, marginal = (verdict_on(np.arange(100) >= wrong, None, 0.9) for wrong in (5, 10))
    assert (hopeful.verdict, marginal.verdict) == ("unproven", "unproven")
    assert marginal.more_labels is None and "No practical number" in str(marginal)
    total = 100 + hopeful.more_labels
    assert total < 600 and verdict_on(np.arange(total) >= total / 20, None, 0.9).verdict == "ready"


@pytest.mark.parametrize(("least", "per_patient", "trials"), [(0.9, 1, 600), (0.8, 4, 60)])
def test_following_the_advice_seldom_ends_in_a_false_ready(least, per_patient, trials):
    follow = runpy.run_path(str(ROOT / "experiments/results/more_labels.py"))["follow"]
    rng = np.random.default_rng(0)
    verdicts = [follow(rng, least, least, per_patient)[0] for _ in range(trials)]
    assert verdicts.count("ready") <= 0.05 * trials


def test_ten_labels_teach_a_class(run, local, tmp_path):
    later, examples = week(14, 400, classes=range(4)), week(15, 10, classes=[3])
    with pytest.raises(pyvil.PyvilError, match="--new-class"):
        pyvil.adapt(local, examples)
    with pytest.raises(pyvil.PyvilError, match="teach the run is 'c3'"):
        pyvil.adapt(local, week(16, 9), new_class="c3")
    pyvil.adapt(
        local, examples, week(16, 100, range(4)).assign(label=""), new_class="c3", out=tmp_path
    )
    taught = pyvil.load(tmp_path)
    assert taught.classes == ["c0", "c1", "c2", "c3"] and accuracy(
        taught, later
    ) > 0.84 > 0.75 > accuracy(local, later)
    assert accuracy(pyvil.adapt(taught, week(17, 12)), later) > 0.84
    assert accuracy(pyvil.adapt(run, examples, new_class="c3"), later) > accuracy(run, later)
    assert pyvil.adapt(taught, week(17, 12), afresh=True).classes == run.classes

    found = pyvil.compare(local, taught, later)
    assert found.accuracy["first"] == pytest.approx(accuracy(local, later))
    assert found.better == "second" and found.is_no_worse(0)


def test_gates_set_the_exit_status(run, local, cli, tmp_path):
    site, worse, better = (
        tmp_path / "site.npz",
        run.save(tmp_path / "a"),
        local.save(tmp_path / "b"),
    )
    np.savez(site, features=vectors(week(18, 300)), labels=list(week(18, 300)["label"]))
    strict = [cli("check", better, site, "--strict", "--min-accuracy", x) for x in (0.8, 0.999)]
    assert [result.status for result in strict] == [0, 1], strict[0].out
    assert cli("check", better, "--strict").status == 1
    assert json.loads(cli("check", better, "--json").out)["more_labels"] == 100
    assert cli("compare", worse, better, site, "--no-worse", 0.02).status == 0
    assert cli("compare", better, worse, site, "--no-worse", 0.02).status == 1
    assert cli("compare", better, worse, site, "--no-worse", 2).status == 2


def test_a_run_that_refers_everything_is_saved_only_if_asked(local, tmp_path):
    options = {"max_error": 0.01, "out": tmp_path / "run"}
    with pytest.raises(pyvil.PyvilError, match="not saved"):
        pyvil.calibrate(local, week(19, 30), **options)
    assert not (tmp_path / "run").exists()
    assert pyvil.calibrate(local, week(19, 30), refer_all=True, **options).path.is_dir()


def test_the_card_of_the_shipped_run_has_its_site_its_evidence_and_its_audit(shipped, tmp_path):
    audited = pyvil.check(shipped, week(31, 200, spread=1.5)).audit
    later = pyvil.calibrate(shipped, week(31, 200, spread=1.5), max_error=0.15)
    page = pyvil.report(later, tmp_path / "card.html").read_text()
    wanted = ["at north", "120 images, 120 of them labelled", "500 labels", "since replaced"]
    wanted += [f"{later.calibration.accuracy:.1%}", "at most 15% are wrong", str(audited)]
    assert [text for text in wanted if text not in page] == []


def test_accuracy_and_sensitivity_come_from_the_one_rule_that_ships(tmp_path):
    sources = week(32, 200, (0, 1), 2.5, at_site=False, domain=np.repeat(list("pq"), 100))
    run = pyvil.train(sources, "discriminant")
    run = pyvil.calibrate(run, week(33, 200, (0, 1), 2.5), positive="c1", sensitivity=0.95)
    later = week(34, 200, (0, 1), 2.5)
    verdict = pyvil.check(run, later)
    row, estimate = verdict.classes["c1"], verdict.accuracy["estimate"]
    assert estimate == pytest.approx((row["sensitivity"] + row["specificity"]) / 2)
    assert estimate != accuracy(run, later)
    page = pyvil.report(run, tmp_path / "card.html", site=later).read_text()
    assert f"Accuracy<b>{estimate:.1%}</b>" in page
