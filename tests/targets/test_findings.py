import json
import warnings
from functools import partial

import numpy as np
import pandas as pd
import pytest
from helpers import TINY, picture, snapshot
from sklearn.metrics import roc_auc_score

import pyvil
from pyvil.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::pyvil.PyvilWarning")
NAMES = ["road", "water"]


def tiles(site, count=100):
    rng = np.random.default_rng(list(map(ord, site)))
    has = rng.random((count, 2)) < [0.5, 0.3]
    x = 0.2 * rng.normal(size=64) + rng.normal(size=(count, 64))
    x[:, :8] += 1.7 * has.repeat(4, 1)
    return pd.DataFrame({"x": list(x), "domain": site} | dict(zip(NAMES, has.T * 1.0)))


@pytest.fixture(scope="module")
def table():
    """Site b says nothing of water, and c leaves it unknown in every other tile."""
    a, b, c = map(tiles, "abc")
    return pd.concat(
        [a, b.assign(water=np.nan), c.assign(water=c["water"][::2])], ignore_index=True
    )


@pytest.fixture(scope="module")
def panel(table, tmp_path_factory):
    out = tmp_path_factory.mktemp("findings") / "run"
    pyvil.train(table, holdout="c", findings=NAMES, steps=8, validations=1, out=out)
    return pyvil.load(out)


def test_a_blank_is_unknown_and_each_finding_has_its_own_figures(panel, table):
    site = table[table["domain"] == "c"]
    frame, found = panel.predict(site).to_frame(), panel.evaluate()["domains"]["c"]
    assert [run.sources for run in panel.questions.values()] == [["a", "b"], ["a"]]
    assert found["n"] == 100 and found["findings"]["water"]["n"] == 50
    for name in NAMES:
        known = site[name].notna().to_numpy()
        area = roc_auc_score(site[name][known], frame[f"p_{name}"][known])
        assert found["classes"][name]["auroc"] == pytest.approx(area, abs=1e-3) and area > 0.85
        alone = panel.questions[name].predict(site).probs[:, 1]
        np.testing.assert_allclose(frame[f"p_{name}"], alone, atol=1e-4)
        assert [name in json.loads(c) for c in frame["prediction"]] == (alone > 0.5).tolist()
    assert found["auroc"] == pytest.approx(np.mean([found["classes"][n]["auroc"] for n in NAMES]))


def test_a_list_says_what_the_columns_say(panel):
    site = tiles("d", 30)
    lists = ["|".join(n for n in NAMES if row[n]) or "none" for _, row in site.iterrows()]
    assert panel.evaluate(site.drop(columns=NAMES).assign(label=lists)) == panel.evaluate(site)
    lacking = panel.evaluate(site.drop(columns="water").assign(label="field"))
    assert list(lacking["domains"]["d"]["classes"]) == ["road"]


def test_each_finding_is_adapted_promised_and_judged(panel, tmp_path):
    site = tiles("d", 420)
    local = pyvil.adapt(panel, site[:60].drop(columns="water"))
    assert [run.adaptation.labels for run in local.questions.values()] == [60, 0]
    pyvil.calibrate(local, site[60:240], sensitivity=0.9, out=tmp_path / "run")
    files, shipped = snapshot(tmp_path / "run"), pyvil.load(tmp_path / "run")
    found = shipped.evaluate(site[240:])["domains"]["d"]["findings"]
    assert all(m["sensitivity"] > 0.85 and m["set_coverage"] > 0.84 for m in found.values())
    frame = shipped.predict(site[240:]).to_frame()
    assert frame["refer"].equals(frame["refer_road"] | frame["refer_water"])
    assert pyvil.check(shipped, site[240:], min_accuracy=0.75).verdict == "ready"
    wrong = pyvil.check(shipped, site[240:].assign(water=1 - site["water"]), min_accuracy=0.75)
    assert wrong.verdict == "not-ready" and "'water'" in wrong.reasons[0]
    with pytest.raises(pyvil.PyvilError, match="holds"):
        panel.save(tmp_path / "run")
    assert snapshot(tmp_path / "run") == files


def test_a_finding_that_is_never_present_is_refused_before_any_work(table, tmp_path):
    for command in (pyvil.train, partial(pyvil.sweep, methods="erm")):
        with pytest.raises(pyvil.PyvilError, match="'water' marked as present"):
            command(table.assign(water=0), findings=NAMES, out=tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_two_panels_are_compared_finding_by_finding(panel, table, tmp_path):
    muddled = table.assign(
        water=1 - table["water"].where(table["domain"] == "a", 1 - table["water"])
    )
    worse, site = pyvil.train(muddled, "discriminant", "c", findings=NAMES), tiles("d")
    found = pyvil.compare(panel, worse, site)
    alone = [pyvil.compare(panel.questions[n], worse.questions[n], site) for n in NAMES]
    assert list(found.findings.values()) == alone and [c.better for c in alone][1] == "first"
    assert found.auroc["difference"] == pytest.approx(
        np.mean([c.auroc["difference"] for c in alone])
    )
    assert found.accuracy["low"] > -0.6 and not found.is_no_worse(0.6)
    assert main(["compare", str(panel.path), str(worse.save(tmp_path / "worse"))]) == 0


def test_the_monitor_watches_each_findings_rate(panel):
    site = tiles("d", 900)
    local, later = pyvil.adapt(panel, site[:300].drop(columns=NAMES)), site[450:]
    drift = pyvil.monitor(local, site[300:450], later[later["water"] > 0])
    assert drift.batches[0].change == "none" and drift.alarm
    assert drift.batches[1].mix["water"] > 0.8 > 0.45 > drift.baseline_mix["water"]


def test_results_by_column_and_by_patient(panel, capsys, tmp_path):
    site = tiles("d", 60).sort_values(NAMES).assign(camera=["old", "new"] * 30)
    site["group"] = [f"{r}{w}-{n // 3}" for n, (r, w) in enumerate(site[NAMES].to_numpy())]
    found = panel.evaluate(site, by="camera")["domains"]["d"]["subgroups"]["camera"]
    alone = panel.evaluate(site[site["camera"] == "old"])["domains"]["d"]
    assert found["old"]["classes"] == alone["classes"]
    assert pyvil.check(panel, site, by="camera").subgroups["camera"]["old"]["n"] == 30
    assert panel.evaluate(site, by_group=True)["domains"]["d"]["n"] == site["group"].nunique()
    prediction = panel.predict(site)
    expected = prediction.to_frame().groupby("group")["p_water"].mean()
    patients = prediction.to_group_frame().set_index("group")
    np.testing.assert_allclose(patients["p_water"][expected.index], expected, atol=1e-5)


def test_a_stated_rate_moves_its_finding_alone(panel):
    x, local = np.stack(tiles("d")["x"]), pyvil.adapt(panel, class_mix="water=2%")
    before, after = (each.predict(x).probs for each in (panel, local))
    assert after[:, 0].equal(before[:, 0]) and (after[:, 1] < before[:, 1]).all()
    with pytest.raises(pyvil.PyvilError, match="or 30%"):
        pyvil.adapt(panel, class_mix="water=2")


def test_summaries_of_findings_combine_as_their_images_train(table, tmp_path):
    files = [tmp_path / f"{name}.safetensors" for name in "ab"]
    for file in files:
        pyvil.summarize(table[table["domain"] == file.stem], file, findings=NAMES)
    assert main(["combine", *map(str, files), "--out", str(tmp_path / "run")]) == 0
    grown = pyvil.combine(tmp_path / "run", pyvil.summarize(table[200:], findings=NAMES))
    whole, x = pyvil.train(table, "discriminant", findings=NAMES), np.stack(tiles("d")["x"])
    np.testing.assert_allclose(grown.predict(x).probs, whole.predict(x).probs, atol=5e-3)
    with pytest.raises(pyvil.PyvilError, match="one or two images"):
        pyvil.summarize(table[:100].assign(water=table["water"][1:100]), findings=NAMES)


@pytest.mark.slow
def test_a_sweep_averages_the_findings_that_a_domain_has(table, tmp_path):
    data = pd.concat([table, tiles("d")], ignore_index=True)
    options = {"findings": NAMES, "methods": "discriminant", "seeds": 1, "holdouts": ["a", "b"]}
    sweep = pyvil.sweep(data, tmp_path, **options, workers=1)
    areas = {
        (job.question, domain): pyvil.load(sweep.runs[job.run])
        .predictions[domain]
        .metrics()["auroc"]
        for job in sweep.jobs
        for domain in job.holdout
    }
    assert set(areas) == {("road", "a"), ("road", "b"), ("water", "a")}
    expected = [(areas["road", "a"] + areas["water", "a"]) / 2, areas["road", "b"]]
    assert sweep.scores()["auroc"].tolist() == pytest.approx(expected)
    water = pyvil.load_sweep(tmp_path).summary(["auroc"], positive="water")
    assert water.statistics["mean"].tolist() == pytest.approx([areas["water", "a"]] * 3)
    assert not water.flags and pyvil.sweep(data, tmp_path, **options).jobs == sweep.jobs


def test_images_go_from_a_table_to_the_service(tmp_path, capsys):
    from fastapi.testclient import TestClient

    rng, rows, path = np.random.default_rng(0), ["path,label,domain"], tmp_path / "t.csv"
    for site, number in np.ndindex(2, 12):
        picture(number % 3, site, rng).save(tmp_path / f"{site}-{number}.png")
        rows.append(f"{site}-{number}.png,{['none', 'road', 'road|water'][number % 3]},s{site}")
    path.write_text("\n".join(rows))
    assert main(["data", str(path)]) == 2 and "--findings" in capsys.readouterr().err
    assert main(["data", str(path), "--findings", "road,water", "--json"]) == 0
    audit = json.loads(capsys.readouterr().out)
    assert (audit["images"], audit["counts"]["s0"]) == (24, {"road": 8, "water": 4})
    options = TINY | {"finetune": "none", "steps": 2, "validations": 1}
    panel = pyvil.train(path, "erm", findings=NAMES, **options)
    client = TestClient(pyvil.create_app(panel, log=tmp_path / "log"), base_url="http://localhost")
    answer = client.post("/predict", files={"image": (tmp_path / "0-2.png").read_bytes()}).json()
    row = panel.predict(path).to_frame().iloc[2]
    assert answer["prediction"] == json.loads(row["prediction"])
    assert answer["p_water"] == pytest.approx(row["p_water"], abs=1e-4)
    assert client.get("/run").json()["classes"] == NAMES
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        (batch,) = pyvil.monitor(panel, *(tmp_path / "log").iterdir(), baseline=path).batches
    assert batch.images == 1 and not any("left out" in str(each.message) for each in said)

    path.write_text("path,domain,road,water\n0-0.png,a,1,\n0-1.png,a,-1,0")
    assert main(["data", str(path), "--findings", "road,water"]) == 2
    assert "line 3 has '-1' for road" in capsys.readouterr().err
