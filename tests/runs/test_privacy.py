"""A run's folder tells a stranger nothing about a patient, and its owner's are remembered."""

import hashlib
import json
import re
import shutil
import stat

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, TINY, snapshot
from release import store_v2

import pyvil

pytestmark = pytest.mark.filterwarnings("ignore::pyvil.PyvilWarning")
OLD = ROOT / "tests" / "stored" / "v3"


def table(first, count, seed, **columns):
    rng, labels = np.random.default_rng(seed), np.arange(2 * count) // 2 % 2
    x = pd.DataFrame(rng.normal(size=(2 * count, 4)) + 6 * labels[:, None], columns=list("wxyz"))
    groups = [f"MRN{first + row // 2}" for row in range(2 * count)]
    return x.assign(label=np.array(["ill", "well"])[labels], group=groups, **columns)


@pytest.fixture(scope="module")
def data():
    parts = [table(7_000 + 100 * n, 20, n, domain=name) for n, name in enumerate("pqr")]
    return pd.concat(parts, ignore_index=True)


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    options = {"steps": 30, "feature_dim": 8, "lr": 0.03, "temperature": "validation"}
    return pyvil.train(data, "erm", "r", out=tmp_path_factory.mktemp("run"), **options)


@pytest.fixture
def elsewhere(monkeypatch, tmp_path):
    return lambda: monkeypatch.setenv("PYVIL_KEYS", str(tmp_path / "other keys"))


def words_in(folder):
    texts = [content for file, content in snapshot(folder).items() if file.suffix == ".json"]
    return set(re.findall(rb"[0-9a-f]{16,}", b" ".join(texts)))


def ids_found(folder, guesses):
    """By hashing each guess, under every word of the folder as the key."""
    words = words_in(folder)
    keys = [b"", *(word[:64] for word in words)]
    hashes = (
        (name, hashlib.blake2b(name.encode(), digest_size=10, key=key).hexdigest().encode())
        for name in guesses
        for key in keys
    )
    return {name for name, digest in hashes if digest in words}


def test_the_folder_confirms_no_id_and_holds_no_whole_digest(run, data):
    assert not ids_found(run.path, data["group"].unique())
    # The fingerprints cover the ids, so their other ingredients must be missing.
    digests = {example.digest.encode() for example in pyvil.load_data(data).examples}
    assert not digests & words_in(run.path)
    assert not any(b"MRN" in content for content in snapshot(run.path).values())


def test_a_stranger_cannot_tell_a_trained_patient_from_a_new_one(run, elsewhere):
    trained, new = table(7_000, 60, 9), table(9_000, 60, 9)
    assert (pyvil.check(run.path, trained).labels, pyvil.check(run.path, new).verdict) == (
        80,
        "ready",
    )
    elsewhere()
    verdicts = [pyvil.check(run.path, site) for site in (trained, new)]
    assert verdicts[0].to_dict() == verdicts[1].to_dict()
    assert verdicts[0].verdict == "unproven" and "cannot check patients" in str(verdicts[0])
    assert pyvil.calibrate(run.path, new).calibration.guarantee == "none"
    assert pyvil.check(run.path, new, new_patients=True).verdict == "ready"
    assert pyvil.calibrate(run.path, new, new_patients=True).calibration.guarantee == "sample"


def test_a_receiver_remembers_patients_of_their_own(run, elsewhere):
    elsewhere()
    local = pyvil.adapt(run.path, table(9_000, 20, 3))
    assert pyvil.check(local, table(9_000, 30, 4)).labels == 20


def test_the_key_goes_to_another_machine_and_stays_private(run, elsewhere, cli, tmp_path):
    assert cli("key", "--export", file := tmp_path / "mine.key").status == 0
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert not any(file.read_bytes() in content for content in snapshot(run.path).values())
    assert cli("key", "--export", file).status == 2
    elsewhere()
    assert "no key" in cli("key", "--import", run.path / "run.json").err
    assert cli("key", "--import", file).status == 0
    verdict = pyvil.check(run.path, table(7_000, 60, 9))
    assert verdict.labels == 80 and "cannot check" not in str(verdict)


def test_a_file_name_of_digits_alone_is_not_stored(tree, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = pyvil.load_data(tree).table[["path", "label", "domain"]]
    names = [str(7_340_000 + row) for row in range(len(rows))]
    for path, name in zip(rows["path"], names):
        shutil.copy(path, name)
    pyvil.train(rows.assign(path=names), "erm", "sketch", out="run", **TINY | {"steps": 2})
    assert not re.search(rb'"734\d{4}"', b"".join(snapshot(tmp_path / "run").values()))


@pytest.mark.parametrize("name", ["default", "shipped"])
def test_saving_a_run_of_format_3_again_removes_its_key(name, tmp_path, elsewhere):
    ids, salt = (
        store_v2.data().table["group"].unique(),
        json.loads((OLD / name / "ledger.json").read_text())["salt"],
    )
    assert len(ids_found(OLD / name, ids)) == len(ids)
    cleaned = pyvil.load(shutil.copytree(OLD / name, tmp_path / name))
    cleaned.save(cleaned.path, overwrite=True)
    assert not ids_found(cleaned.path, ids) and salt.encode() not in words_in(cleaned.path)
    others = pd.DataFrame(np.ones((4, 64)).cumsum(0)).assign(label="0", group="patient a3")
    with pytest.raises(pyvil.PyvilError, match="other images of their patients"):
        pyvil.check(cleaned.path, others)
    elsewhere()
    assert "cannot check patients" in str(pyvil.check(cleaned.path, others))


def test_a_calibration_without_the_key_is_not_finished_once_the_key_is_there(
    run, monkeypatch, tmp_path
):
    with monkeypatch.context() as patch:
        patch.setenv("PYVIL_KEYS", str(tmp_path / "none"))
        pyvil.calibrate(run, table(9_000, 60, 9), out=tmp_path / "run")
    with pytest.raises(pyvil.PyvilError, match="guarantee none, not sample"):
        pyvil.calibrate(run, table(9_000, 60, 9), out=tmp_path / "run")


def test_an_earlier_run_opens_where_no_key_can_be_kept(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PYVIL_KEYS", str(tmp_path / "file" / "keys"))
    with pytest.warns(pyvil.PyvilWarning, match="cannot keep a key"):
        assert len(pyvil.load(OLD / "default").score(store_v2.data(), "a")) < 60
