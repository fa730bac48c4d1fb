"""No picture or patient that a run has used is scored, and the run names none of them."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import TINY, snapshot, write_dicom
from PIL import Image

import pyvil
from pyvil.data.splits import split_sources

QUICK = {"steps": 30, "feature_dim": 8, "lr": 0.03, "validations": 1, "temperature": "validation"}
pytestmark = pytest.mark.filterwarnings("ignore::pyvil.PyvilWarning")


def table(patients, each=2, seed=0, **columns):
    """Two easy classes, with new vectors for every seed."""
    rng, labels = np.random.default_rng(seed), np.arange(len(patients) * each) % 2
    x = rng.normal(size=(len(labels), 4)) + 6 * labels[:, None]
    named = {"label": np.array(["a", "b"])[labels], "group": np.repeat(patients, each)}
    return pd.DataFrame(x, columns=list("wxyz")).assign(**named, **columns)


def ids(prefix, count, start=0):
    return [f"{prefix}{number}" for number in range(start, start + count)]


def sources(names):
    tables = [table(names(d), seed=100 + seed, domain=d) for seed, d in enumerate("pqr")]
    return pd.concat(tables, ignore_index=True)


@pytest.fixture(scope="module")
def run():
    return pyvil.train(sources(lambda domain: ids(f"mrn-{domain}-", 30)), "erm", **QUICK)


def test_other_images_of_the_patients_that_adapted_a_run_prove_nothing(run, tmp_path):
    local = pyvil.load(pyvil.adapt(run, table(ids("s", 30))).save(tmp_path))
    again, new = table(ids("s", 30), seed=1), table(ids("s", 50, start=30), seed=2)
    verdict = pyvil.check(local, again)
    assert (verdict.verdict, verdict.labels) == ("unproven", 0)
    assert any("adapted with these pictures or patients" in line for line in verdict.reasons)
    for command in (local.evaluate, lambda site: pyvil.calibrate(local, site)):
        with pytest.raises(pyvil.PyvilError, match="adapted with these pictures or patients"):
            command(again)
    both = pd.concat([again, new], ignore_index=True)
    assert pyvil.check(local, both).labels == len(local.score(both)) == 100
    assert pyvil.calibrate(local, again, new).calibration.images == 100


def test_other_images_of_training_patients_are_left_out(run):
    site = table([*ids("mrn-q-", 10), *ids("s", 20)])
    assert pyvil.check(run, site).labels == len(run.score(site)) == 40
    with pytest.raises(pyvil.PyvilError, match="other images of their patients"):
        pyvil.check(run, table(ids("mrn-q-", 10)))


@pytest.mark.parametrize("seed", range(3))
def test_no_sequence_of_commands_scores_a_used_picture_or_patient(run, tmp_path, seed):
    rng, used = np.random.default_rng(seed), set(ids("mrn-p-", 30))
    pool = table([*ids("s", 60), *ids("mrn-p-", 4)], each=4, seed=seed)
    used_rows = set()
    for turn in range(7):
        site = pool.sample(14, random_state=rng)
        given = site.drop(columns="group") if rng.random() < 0.25 else site
        is_free = ~site.index.isin(used_rows) & ("group" not in given or ~site["group"].isin(used))
        command = rng.choice(["adapt", "calibrate", "reload"])
        assert pyvil.check(run, given).labels <= is_free.sum()
        if command == "reload":
            run = pyvil.load(run.save(tmp_path / str(turn)))
        else:
            run = getattr(pyvil, command)(run, given)
            used |= set(given.get("group", []))
            used_rows |= set(site.index)
        # A picture that was used gives its patient away, even where it came without an id.
        barred = used | set(pool["group"][sorted(used_rows)])
        assert set(run.score(pool).groups) == set(pool["group"]) - barred


def test_a_few_patients_never_prove_a_site(run):
    site = table(ids("s", 3), each=100)
    site.loc[0, "label"] = "b"
    verdict = pyvil.check(run, site)
    assert verdict.verdict == "unproven"
    assert "from 3 patients" in verdict.reasons[0]


def test_copies_count_once(run):
    rows = table(ids("s", 12), each=1).drop(columns="group")
    for site in (pd.concat([rows] * 5), pd.concat([rows] * 5).assign(domain="new")):
        calibration = pyvil.calibrate(run, site).calibration
        assert calibration.images == len(run.score(site)) == pyvil.check(run, site).labels == 12
        assert calibration.max_error > 0.15


def test_one_patients_slices_are_one_patient(trained, tree, tmp_path):
    for file in (tree / "sketch").rglob("*.png"):
        target = tmp_path / file.parent.name / f"{file.stem}.dcm"
        write_dicom(target, np.asarray(Image.open(file)), "RGB", PatientID="7")
    run = trained("erm")
    assert pyvil.check(run, tmp_path).accuracy["low"] < 0.05
    assert run.evaluate(tmp_path)["domains"][tmp_path.name]["intervals"]["accuracy"][0] < 0.05
    assert pyvil.calibrate(run, tmp_path).calibration.refers_everything


@pytest.mark.parametrize("suffix", [".bmp", ".dcm"])
def test_a_picture_is_known_however_it_is_saved(trained, own_tree, suffix):
    for file in list((own_tree / "art").rglob("*.png")):
        target = own_tree / "copy" / file.parent.name / f"{file.stem}{suffix}"
        target.parent.mkdir(parents=True, exist_ok=True)
        if suffix == ".dcm":
            write_dicom(target, np.asarray(Image.open(file)), "RGB")
        else:
            Image.open(file).save(target)
    with pytest.raises(pyvil.PyvilError, match="trained on 30 of the site's 30"):
        pyvil.check(trained("erm"), own_tree / "copy")
    assert sum("leak" in p.reason for p in pyvil.audit_data(own_tree).problems) == 30
    with pytest.warns(pyvil.PyvilWarning, match="leak: 30 held-out images"):
        run = pyvil.train(own_tree, "erm", ["copy", "sketch"], **TINY | {"steps": 2})
    assert "copy" not in run.predictions.domains


def test_hospitals_that_each_count_from_1_share_no_patient():
    data = sources(lambda domain: ids("", 30, start=1))
    assert pyvil.audit_data(data).problems == []
    run = pyvil.train(data, "erm", "r", **QUICK)
    assert len(run.predictions["r"]) == pyvil.check(run, table(ids("", 30, start=1))).labels == 60
    with pytest.raises(pyvil.PyvilError, match="trained on"):
        pyvil.check(run, table(ids("", 30, start=1), domain="p"))
    data["split"] = np.where((data["group"].astype(int) + data.index // 60) % 4, "train", "val")
    assert len(split_sources(pyvil.load_data(data), 0.2, 0)[1]) == (data["split"] == "val").sum()


@pytest.mark.parametrize("tag", [None, "IssuerOfPatientID", "PatientBirthDate"])
def test_a_dicom_id_belongs_to_its_issuer_or_site(tmp_path, tag):
    rng = np.random.default_rng(0)

    def write(site, number, home):
        tags = {tag: f"1950010{home + 1}"} if tag else {}
        path = tmp_path / f"site{site}" / "xy"[number % 2] / f"{home}-{number}.dcm"
        write_dicom(path, rng.integers(255, size=(8, 8), dtype="u1"), PatientID=str(number), **tags)

    for site, number in np.ndindex(3, 6):
        write(site, number + 1, site)
    assert pyvil.load_data(tmp_path).table["group"].nunique() == 18
    assert pyvil.audit_data(tmp_path).problems == []
    write(2, 1, home=0)
    assert len(pyvil.audit_data(tmp_path).problems) == bool(tag)


def test_a_run_names_no_file_or_patient_and_its_owner_still_sees_them(own_tree, tmp_path):
    rows = pyvil.load_data(own_tree).table[["path", "label", "domain"]]
    rows["group"] = [f"secret-{row // 2}" for row in range(len(rows))]
    rows.loc[0, "label"] = "rows"
    rows.to_csv(manifest := tmp_path / "cohort.csv", index=False)
    settings = TINY | {"finetune": "none", "temperature": "domains"}
    run = pyvil.train(manifest, "erm", "sketch", out=tmp_path / "run", **settings)
    pyvil.adapt(run, domain="sketch", labels=9, out=tmp_path / "local")
    for name in ("run", "local"):
        for content in snapshot(tmp_path / name).values():
            assert b"secret" not in content and b".png" not in content
    owned = pyvil.load(run.path)
    assert list(owned.predictions.images["path"]) == list(run.predictions.images["path"])
    assert set(owned.predictions.groups) < set(rows["group"])
    assert owned.doubtful_labels["path"][0] == rows["path"][0]
    manifest.unlink()
    assert pyvil.load(run.path).predictions.evaluate() == run.evaluate()


def test_picks_never_pass_for_a_random_sample_on_another_computer(
    cli, trained, tree, tmp_path, empty_cache
):
    run, site, picks = trained("erm").path, tmp_path / "site", tmp_path / "picks.csv"
    site.mkdir()
    for file in (tree / "sketch").rglob("*.png"):
        shutil.copy(file, site / f"{file.parent.name}-{file.name}")
    cli("suggest", run, site, "--images", 12, "--out", picks)
    filled = pd.read_csv(picks).assign(label=lambda t: t["path"].str.extract(r"(\w+)-\d+\.png"))
    filled[::-1].to_csv(picks, index=False, sep=";")
    shutil.rmtree(empty_cache)
    assert json.loads(cli("check", run, picks, "--json").out)["labels"] == 0
    for command in (["evaluate"], ["calibrate", "--out", tmp_path / "out"]):
        assert "picked by `suggest`" in cli(command[0], run, picks, *command[1:]).err
    assert pyvil.adapt(run, picks).calibration.guarantee == "none"
    assert pyvil.check(run, picks, tree / "sketch").labels == 30  # The whole site is no pick.


def test_calibrating_again_with_groups_is_no_finished_run(run, tmp_path):
    site = table(ids("s", 10), each=6)
    pyvil.calibrate(run, site.drop(columns="group"), out=tmp_path)
    with pytest.raises(pyvil.PyvilError, match="other groups"):
        pyvil.calibrate(run, site, out=tmp_path)


def test_a_class_that_the_sources_lack_counts_as_errors(run):
    site = table(ids("s", 50))
    site.loc[:19, "label"] = "basophil"
    assert pyvil.check(run, site).accuracy["estimate"] == 0.8
    assert run.score(site).metrics()["accuracy"] == 0.8
    assert pyvil.calibrate(run, site).calibration.accuracy == 0.8
    assert pyvil.adapt(run, site).adaptation.score["accuracy"] == 0.8


def test_sources_that_confound_class_and_site_are_refused():
    data = table(ids("s", 30)).assign(domain=lambda rows: "hospital " + rows["label"])
    with pytest.raises(pyvil.PyvilError, match="class and site cannot be told apart"):
        pyvil.train(data, "erm")


def test_all_four_commands_take_the_same_site_files(cli, trained, own_tree, tmp_path):
    run, site = trained("erm").path, own_tree / "sketch"
    (site / "rows").rename(site / "unlabelled")
    listed = [{"path": file, "label": "rows"} for file in sorted(site.glob("unlabelled/*"))[:4]]
    pd.DataFrame(listed).to_csv(more := tmp_path / "more.csv", index=False)
    assert json.loads(cli("evaluate", run, site, more, "--json").out)["domains"]["site"]["n"] == 24
    assert json.loads(cli("check", run, site, more, "--json").out)["labels"] == 24
    assert "24 labelled" in cli("calibrate", run, site, more, "--out", tmp_path / "c").out
    assert "24 of them labelled" in cli("adapt", run, site, more, "--out", tmp_path / "a").out
