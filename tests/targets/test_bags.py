from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY, picture
from PIL import Image

import pyvil
from pyvil.cli import main
from pyvil.methods.shifts import _FOR_BAGS
from pyvil.models.bag_search import fit_pooling
from pyvil.training import feed

pytestmark = pytest.mark.filterwarnings("ignore::pyvil.PyvilWarning")
QUICK = {"bags": "scan", "holdout": "c", "method": "discriminant"}


def images(rng, size, is_ill, everywhere):
    """In an ill bag, one image shows it clearly, or all do a little."""
    x = rng.normal(size=(size, 8))
    x[: None if everywhere else 1, 0] += is_ill * (0.7 if everywhere else 4)
    return x


def scans(site, sizes, everywhere=False, shift=None):
    """Two bags a patient, of which the second is ill."""
    rng, parts = np.random.default_rng(list(map(ord, site))), []
    shift = 0.2 * rng.normal(size=8) if shift is None else shift
    for number, size in enumerate(sizes):
        x, shows = shift + images(rng, size, number % 2, everywhere), np.arange(size) < number % 2
        cells = {"label": ["clear", "ill"][number % 2], "domain": site, "shows": shows.astype(str)}
        names = {"group": f"{site}-p{number // 2}", "scan": f"{site}-{number}"}
        parts.append(pd.DataFrame({"x": list(x)} | cells | names))
    return pd.concat(parts, ignore_index=True)


@pytest.fixture(scope="module")
def table():
    return pd.concat([scans(site, [5, 5, 12, 12] * 15) for site in "abc"], ignore_index=True)


@pytest.fixture(scope="module")
def run(table):
    return pyvil.train(table, **QUICK)


def test_a_bag_is_one_row_whose_evidence_is_the_image_that_shows_it(run, table, tmp_path):
    site = table[table["domain"] == "c"].reset_index(drop=True)
    frame = pyvil.load(run.save(tmp_path / "run")).predict(site).to_frame()
    found = run.evaluate()["domains"]["c"]
    assert frame.columns[0] == "bag" and len(frame) == found["n"] == 60 and found["auroc"] > 0.93
    places = frame["evidence"][frame["label"] == "ill"].str.extract(r"(\d+)")[0].astype(int)
    assert (site["shows"][places] == "True").mean() > 0.85
    assert "c-1" not in (tmp_path / "run" / "predictions.json").read_text()


@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param([5] * 100, id="small"),
        pytest.param([100] * 70, id="large", marks=pytest.mark.slow),
        pytest.param([5, 5, 5, 5, 100, 100] * 10, id="mixed", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("everywhere", [False, True])
def test_bags_of_5_and_of_500_are_calibrated_whatever_it_was_trained_on(sizes, everywhere):
    shift = 0.15 * (-1) ** np.arange(8)  # The sources lie on either side of the usual site.
    table = pd.concat([scans("a", sizes, everywhere, shift), scans("b", sizes, everywhere, -shift)])
    run = pyvil.train(table, "discriminant", bags="scan")
    assert run.model.pooling.attends != everywhere
    rng, labels = np.random.default_rng(0), np.arange(1000) % 2
    for size in (5, 500):  # Each bag is of a site of its own, since one site may be off either way.
        bags = (images(rng, size, y, everywhere) + 0.2 * rng.normal(size=8) for y in labels)
        vectors = torch.stack([run.model.pooling(torch.tensor(bag).float()) for bag in bags])
        probs = run.predictor.read_out(run.model.standardize(vectors)).log_probs.exp()
        found = pyvil.Prediction.from_probabilities(probs, labels).metrics()
        assert probs[:, 1].mean() == pytest.approx(0.5, abs=0.06)
        assert found["ece"] < 0.06 and found["auroc"] > 0.75


def test_large_bags_are_told_apart_and_pieces_change_nothing(run, monkeypatch):
    site = scans("d", [500] * 24)
    whole = run.predict(site).to_frame()
    assert whole["p_ill"][::2].mean() < 0.25 and whole["p_ill"][1::2].mean() > 0.6
    monkeypatch.setattr(feed, "_POOLED_AT_ONCE", 333)
    pd.testing.assert_frame_equal(run.predict(site).to_frame(), whole, atol=1e-4)


def test_the_pooled_score_of_each_class_is_the_log_mean_exp():
    rng, labels = np.random.default_rng(0), torch.arange(90) % 3
    bags = torch.tensor(rng.normal(size=(90, 5, 8))).float()
    bags[:, 0, :3] += 4 * torch.eye(3)[labels] * (labels > 0)[:, None]
    pooling = fit_pooling(list(bags), labels, 0 * labels, torch.arange(90), 3)
    x = bags[:6].flatten(0, 1)
    expected = pooling.scores(x).exp().mean(0).log()[1:]
    torch.testing.assert_close(pooling.scores(pooling(x)[None])[0, 1:], expected, atol=1e-3, rtol=0)


def test_evidence_is_counted_in_patients_and_a_used_bag_is_known(run, table):
    site = scans("d", [5] * 60)
    taught = pyvil.adapt(run, site[:100])
    verdict = pyvil.check(taught, site)
    assert verdict.labels == 40 and "40 labelled bags of the site, from 20 patients" in str(verdict)
    trimmed = site[site.index % 5 > 0].drop(columns="group")
    assert pyvil.check(taught, trimmed).labels == 40


def test_the_export_takes_a_batch_for_one_bag(run, tmp_path):
    import onnxruntime

    x = np.stack(scans("d", [3, 7])["x"]).astype(np.float32)
    session = onnxruntime.InferenceSession(pyvil.export(run, tmp_path / "m.onnx"))
    for bag in (x[:3], x[3:]):
        np.testing.assert_allclose(
            session.run(None, {"features": bag})[0], run.predict(bag).probs, atol=1e-4
        )


def test_summaries_of_bags_take_their_plain_means(run):
    sites = [scans(name, [12] * 40, everywhere=True) for name in "abd"]
    first = pyvil.combine(pyvil.summarize(sites[0], bags="scan"))
    combined = pyvil.combine(first, pyvil.summarize(sites[1], bags="scan"))
    means = [
        s.groupby("scan", sort=False)
        .agg({"x": lambda x: [np.mean([*x], 0)], "label": "first", "domain": "first"})
        .explode("x")
        for s in sites
    ]
    expected = pyvil.train(pd.concat(means[:2]), "discriminant", site_priors=_FOR_BAGS).predict(
        means[2]
    )
    found = combined.predict(sites[2])
    np.testing.assert_allclose(found.probs, expected.probs, atol=5e-3)
    places = found.to_frame().query("prediction == 'ill'")["evidence"].str.extract(r"(\d+)")[0]
    assert np.stack(sites[2]["x"][places.astype(int)])[:, 0].mean() > 1.5
    with pytest.raises(pyvil.PyvilError, match="its own way"):
        pyvil.combine(run, pyvil.summarize(sites[2], bags="scan"))


def test_faults_are_named_by_their_line(tmp_path, capsys):
    for n in range(3):
        Image.new("RGB", (8, 8), (40 * n, 0, 0)).save(tmp_path / f"{n}.png")
    for last, fault in [
        ("ill,a,s1", "line 4 has the label 'ill', and its bag 's1' also has 'clear'"),
        ("clear,b,s1", "line 4 has the site 'b', and its bag 's1' also has 'a'"),
        ("clear,a,", "line 4 has no scan"),
    ]:
        rows = ["path,label,domain,scan", "0.png,clear,a,s1", "1.png,ill,a,s2", f"2.png,{last}"]
        (tmp_path / "t.csv").write_text("\n".join(rows))
        assert main(["data", str(tmp_path / "t.csv"), "--bags", "scan"]) == 2
        assert fault in capsys.readouterr().err
    with pytest.raises(pyvil.PyvilError, match="frozen"):
        pyvil.train(tmp_path / "t.csv", bags="scan", finetune="all")


def test_bags_of_images_go_the_whole_way(tmp_path):
    from fastapi.testclient import TestClient

    rng, rows = np.random.default_rng(0), []
    for site, scan, place in np.ndindex(3, 8, 2):
        picture(scan % 2 * place, site, rng).save(path := tmp_path / f"{site}{scan}{place}.png")
        rows.append((str(path), ["clear", "ill"][scan % 2], "abc"[site], f"s{site}{scan}"))
    table = pd.DataFrame(rows, columns=["path", "label", "domain", "scan"])
    table.to_csv(tmp_path / "t.csv", index=False)
    options = TINY | {"finetune": "none", "bags": "scan", "steps": 4, "validations": 1}
    pyvil.train(tmp_path / "t.csv", "vil", "c", out=tmp_path / "run", **options)
    run, site = pyvil.load(tmp_path / "run"), table[table["domain"] == "c"]
    saved = run.predictions["c"].to_frame().set_index("bag")
    assert site.set_index("path")["scan"][saved["evidence"]].tolist() == list(saved.index)

    asked = pyvil.suggest(run, site.assign(label=""), images=2)
    assert len(asked) == 4 and asked["scan"].nunique() == 2
    asked.loc[::2, "label"] = ["clear", "ill"]
    assert pyvil.adapt(run, site.assign(label=""), asked).adaptation.labels == 2

    uploads = [("image", (path, Path(path).read_bytes())) for path in site["path"][:2]]
    client = TestClient(pyvil.create_app(run, log=tmp_path / "log"), base_url="http://localhost")
    answer = client.post("/predict", files=uploads).json()
    described = client.get("/openapi.json").json()["components"]["schemas"]["Row"]["required"]
    assert described == [name for name in answer if name != "warnings"]
    assert answer["p_ill"] == pytest.approx(saved["p_ill"]["s20"], abs=1e-4)
    assert answer["evidence"] == saved["evidence"]["s20"]
    drift = pyvil.monitor(run, *(tmp_path / "log").iterdir(), site, baseline=table)
    assert [batch.images for batch in drift.batches] == [1, 8]
    shown = pyvil.explain(run, site[:2], similar=0).data.examples
    assert [example.path for example in shown] == [answer["evidence"]]


def test_bags_that_share_a_blank_image_each_keep_it(run):
    site = scans("d", [4] * 24)
    site["x"] = [np.zeros(8) if place % 4 == 3 else x for place, x in enumerate(site["x"])]
    verdict = pyvil.check(run, site)
    assert (verdict.labels, verdict.auroc) == (24, run.predict(site).metrics()["auroc"])
