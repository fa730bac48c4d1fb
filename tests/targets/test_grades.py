import json

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import cohen_kappa_score, roc_auc_score

import pyvil
from pyvil.cli import main
from pyvil.models.likelihoods import AdjacentGrades

pytestmark = pytest.mark.filterwarnings("ignore::pyvil.PyvilWarning")
GRADES = ["none", "mild", "moderate", "severe"]


def graded(site, count, seed, cuts=(-1, 0, 1)):
    rng = np.random.default_rng(seed)
    severity, x = 1.3 * rng.normal(size=count), rng.normal(size=(count, 64))
    x[:, :4] += severity[:, None]
    labels = np.take(GRADES, np.searchsorted(cuts, severity))
    return pd.DataFrame({"x": list(x + 0.2 * rng.normal(size=64)), "label": labels, "domain": site})


@pytest.fixture(scope="module")
def table():
    return pd.concat([graded(site, 120, n) for n, site in enumerate("abc")], ignore_index=True)


@pytest.fixture(scope="module")
def run(table):
    return pyvil.train(table, holdout="c", grades=GRADES, steps=12, validations=1)


def test_the_odds_of_adjacent_grades_all_follow_one_score():
    likelihood, outputs = AdjacentGrades(5), torch.randn(7, 5)
    odds = likelihood.distribution(outputs).logits.diff() - likelihood.bias.diff()
    slopes = np.polyfit(range(5), outputs.T.numpy(), 1)[0]
    np.testing.assert_allclose(odds.detach(), np.tile(slopes[:, None], 4), atol=1e-5)


def test_the_figures_are_scikit_learns(run):
    prediction = run.predictions["c"]
    frame, found = prediction.to_frame(), prediction.metrics(True, positive="moderate")
    truth, said = (frame[name].map(GRADES.index) for name in ("label", "prediction"))
    assert run.classes == GRADES and found["kappa"] > 0.6
    assert found["kappa"] == pytest.approx(cohen_kappa_score(truth, said, weights="quadratic"))
    assert found["mae"] == pytest.approx(abs(truth - said).mean())
    for name in ("kappa", "mae"):
        assert found["intervals"][name][0] < found[name] < found["intervals"][name][1]
    np.testing.assert_allclose(frame["expected_grade"], prediction.probs.numpy() @ range(4), 1e-5)
    cut = found["classes"]["moderate or worse"]
    worse = frame["p_moderate"] + frame["p_severe"]
    assert cut["auroc"] == pytest.approx(roc_auc_score(truth >= 2, worse), abs=1e-3)
    assert cut["sensitivity"] == pytest.approx((said >= 2)[truth >= 2].mean())


def test_a_set_is_a_range_that_holds_the_answer():
    probs = np.random.default_rng(0).dirichlet([0.4] * 4, 300)
    target = pyvil.analysis.Grades(GRADES)
    scores = target.set_scores(torch.from_numpy(probs)).numpy()
    for least in (0.02, 0.2, 0.45, 1):
        sets = scores >= least
        assert sets[range(300), target.decide(probs)].all()
        assert (np.abs(np.diff(sets.astype(int), prepend=0, append=0)).sum(1) == 2).all()
    assert target.completed(torch.tensor([[0, 1, 0, 1]]) > 0).tolist() == [[0, 1, 1, 1]]


def test_the_promises_hold_at_a_cut(run, tmp_path):
    site = graded("d", 1600, 5)
    pyvil.calibrate(run, site[:800], positive="moderate", out=tmp_path / "run")
    loaded, rest = pyvil.load(tmp_path / "run"), site[800:]
    found = loaded.evaluate(rest)["domains"]["d"]
    assert found["set_coverage"] > 0.86 and found["sensitivity"] > 0.9
    assert found["sensitivity"] == found["classes"]["moderate or worse"]["sensitivity"]
    verdict = pyvil.check(loaded, rest, min_sensitivity=0.8, min_specificity=0.3)
    assert verdict.verdict == "ready" and "'moderate or worse'" in verdict.reasons[0]


def test_check_judges_grades_by_kappa(run):
    site = graded("d", 300, 8)
    verdict = pyvil.check(run, site)
    assert verdict.verdict == "ready" and verdict.accuracy["high"] < 0.9
    assert f"kappa is {verdict.kappa:.2f}" in verdict.reasons[0]
    assert pyvil.check(run, site, min_kappa=0.95).verdict == "not-ready"
    assert pyvil.check(run, site, min_accuracy=0.9).verdict == "not-ready"
    few = site[:6].assign(label=run.predict(site[:6]).predicted)
    assert pyvil.check(run, few).verdict == "unproven"


def test_labels_teach_where_a_site_cuts_the_grades(run):
    site = graded("d", 400, 6, cuts=(0, 1, 2))
    taught = pyvil.adapt(run, site[:80])
    before, after = (each.evaluate(site[80:])["domains"]["d"]["mae"] for each in (run, taught))
    assert after < 0.7 * before


def test_summaries_keep_the_order(table):
    parts = [pyvil.summarize(table[table["domain"] == name], grades=GRADES) for name in "ab"]
    whole = pyvil.train(table, "discriminant", "c", grades=GRADES)
    x = np.stack(table["x"][-20:])
    np.testing.assert_allclose(
        pyvil.combine(*parts).predict(x).probs, whole.predict(x).probs, atol=2e-3
    )
    with pytest.raises(pyvil.PyvilError, match="different targets"):
        pyvil.combine(parts[0], pyvil.summarize(table[table["domain"] == "b"]))


def test_what_cannot_be_graded_is_refused(run, table):
    with pytest.raises(pyvil.PyvilError, match="has 'severe', and the grades are none, mild"):
        pyvil.train(table, grades=GRADES[:3])
    with pytest.raises(pyvil.PyvilError, match="has 'ungradable'"):
        pyvil.check(run, graded("d", 20, 7).replace({"label": {"mild": "ungradable"}}))
    with pytest.raises(pyvil.PyvilError, match="fishr cannot take the target grades"):
        pyvil.train(table, "fishr", grades=GRADES)


def test_data_names_the_line_and_offers_the_flag(tmp_path, capsys):
    from PIL import Image

    for n in range(6):
        Image.new("RGB", (8, 8), (40 * n, 0, 0)).save(tmp_path / f"{n}.png")
    rows = [f"{n}.png,{n % 3},{'ab'[n // 3]}" for n in range(6)]
    (path := tmp_path / "t.csv").write_text("\n".join(["path,label,domain", *rows]))
    assert main(["data", str(path)]) == 0 and "--grades 0,1,2" in capsys.readouterr().err
    assert main(["data", str(path), "--grades", "0,1"]) == 2
    assert "line 4 has '2'" in capsys.readouterr().err
    assert main(["data", str(path), "--grades", "2,1,0", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["classes"] == ["2", "1", "0"]
