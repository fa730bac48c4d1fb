"""`monitor` on simulated sites, whose changes are known."""

import json

import numpy as np
import pytest
import scipy
from helpers import feature_data, picture
from PIL import Image, ImageFilter

import pyvil
from pyvil.analysis.drift import TESTS, Drift, Seen

pytestmark = pytest.mark.filterwarnings("ignore::pyvil.PyvilWarning")
MEANS = 2 * np.eye(3, 16)


def seen(rng, count, mix=(0.5, 0.3, 0.2), shift=0.0, per_patient=1):
    patients = np.arange(count) // per_patient
    own = rng.normal(size=(patients[-1] + 1, 16))[patients] * (per_patient > 1)
    x = MEANS[rng.choice(3, count, p=mix)] + rng.normal(size=(count, 16)) + own + shift
    names = np.array([f"{name:x}" for name in rng.integers(2**60, size=count)], dtype=object)
    return Seen(x, scipy.special.softmax(x @ MEANS.T, 1), names[patients])


def changes(baseline, batches):
    return [each.change for each in Drift.of(baseline, [("", b) for b in batches], "abc").batches]


@pytest.mark.parametrize("per_patient", [1, 5])
def test_an_unchanged_site_seldom_alarms_over_50_batches(per_patient):
    rng = np.random.default_rng(0)
    trials = [[seen(rng, n, per_patient=per_patient) for n in [200] + [50] * 50] for _ in range(8)]
    assert {change for first, *rest in trials for change in changes(first, rest)} == {"none"}


def test_the_p_values_hold():
    rng = np.random.default_rng(0)
    found = [Drift.of(seen(rng, 60), [("", seen(rng, 30))], "abc").batches[0] for _ in range(300)]
    # They are multiplied by the number of tests of a batch, and capped at 1.
    shares = {
        kind: np.mean([getattr(each, f"p_{kind}") / tests < 0.05 for each in found])
        for kind, tests in {"images": TESTS, "mix": TESTS, "spread": TESTS, "new_class": 2}.items()
    }
    assert min(shares["images"], shares["mix"]) > 0.005 and max(shares.values()) <= 0.065, shares


@pytest.mark.parametrize(
    ("change", "kind"), [({"mix": (0.05, 0.05, 0.9)}, "class-mix"), ({"shift": 0.7}, "images")]
)
def test_a_new_mix_is_told_from_new_images_and_the_past_stands(change, kind):
    rng = np.random.default_rng(1)
    baseline = seen(rng, 200)
    batches = [seen(rng, 50) for _ in range(5)] + [seen(rng, 50, **change) for _ in range(3)]
    found = changes(baseline, batches)
    assert found == ["none"] * 5 + [kind] * 3 and changes(baseline, batches[:6]) == found[:6]


def test_a_fault_of_one_day_marks_that_day():
    rng = np.random.default_rng(3)
    batches = [seen(rng, 80, shift=1.5 * (day == 2)) for day in range(6)]
    assert changes(seen(rng, 200), batches) == ["none", "none", "images", "none", "none", "none"]


def spoilt(batch, kind, rng):
    x, units = batch.embeddings.copy(), batch.units.copy()
    if kind == "frozen":
        x[:30] = x[0] + 0.01 * rng.normal(size=(30, 16))
    elif kind == "one-id":
        units[:] = "p1"
    elif kind == "new-class":
        x[:50] = 5 * np.eye(16)[7] + rng.normal(size=(50, 16))
    else:
        x += 1.5 * rng.normal(size=x.shape)
    paths = np.arange(len(x)).astype(str).astype(object)
    return Seen(x, scipy.special.softmax(x @ MEANS.T, 1), units, paths)


@pytest.mark.parametrize("kind", ["frozen", "one-id", "new-class", "spread"])
def test_each_kind_of_change_is_named(kind):
    rng = np.random.default_rng(4)
    drift = Drift.of(seen(rng, 200), [("", spoilt(seen(rng, 200), kind, rng))], "abc")
    assert (drift.batches[0].change, drift.alarm, drift.audit_due) == (kind, True, True)
    if kind in ("frozen", "new-class"):
        rows = np.array(drift.batches[0].suspects, dtype=int)
        assert len(rows) >= 25 and np.mean(rows < 50) > 0.9


def test_patients_without_ids_raise_no_alarm_and_hide_no_shift():
    rng = np.random.default_rng(5)

    def unnamed(count, **change):
        batch = seen(rng, count, per_patient=10, **change)
        return Seen(batch.embeddings, batch.probs, seen(rng, count).units)

    baseline = unnamed(300)
    assert [changes(baseline, [unnamed(120)]) for _ in range(12)] == [["none"]] * 12
    assert changes(baseline, [unnamed(200, shift=2.0)]) == ["images"]


def test_faint_patients_without_ids_seldom_raise_an_alarm():
    rng = np.random.default_rng(9)

    def unnamed(count, per_patient, effect):
        who, means = np.arange(count) // per_patient, 2 * np.eye(3, 40)
        x = (
            means[who % 3]
            + rng.normal(size=(count, 40))
            + effect * rng.normal(size=(count, 40))[who]
        )
        return Seen(x, scipy.special.softmax(x @ means.T, 1), seen(rng, count).units)

    kinds = [(10, 0.3), (10, 0.4), (10, 0.55), (4, 0.6), (4, 1.0)] * 16
    found = [changes(unnamed(300, *kind), [unnamed(120, *kind)])[0] for kind in kinds]
    assert np.mean(np.array(found) != "none") <= 0.05


def test_no_alarm_is_no_promise_and_an_audit_falls_due():
    rng = np.random.default_rng(6)
    baseline, weeks = seen(rng, 100), [("", seen(rng, 20)) for _ in range(4)]
    early, late = (Drift.of(baseline, given, "abc") for given in (weeks[:1], weeks))
    assert (early.audit_due, late.audit_due, late.alarm) == (False, True, False)
    assert "cannot show that the answers are right" in str(early) and "due now" in str(late)


def test_small_batches_add_up():
    rng = np.random.default_rng(2)
    found = changes(seen(rng, 200), [seen(rng, 3, shift=0.7) for _ in range(16)])
    assert (found[0], found[-1]) == ("too-few", "images")


def test_the_command_alerts_by_its_exit_status(trained, cli, tmp_path):
    # The sources' seed would draw their pictures again, in another tint.
    rng, run = np.random.default_rng(7), trained("erm")
    for name, count in {"site": 90, "march": 45, "april": 45}.items():
        (tmp_path / name).mkdir()
        for index in range(count):
            image = picture(index % 3, 3, rng).filter(ImageFilter.BoxBlur(0.5 * (name == "april")))
            image.save(tmp_path / name / f"{index}.png")
    site, march, april, local = (tmp_path / n for n in ("site", "march", "april", "local"))
    assert "Adapt it to the site" in cli("monitor", run.path, march).err
    assert cli("monitor", run.path, march, "--baseline", site).status == 0
    pyvil.adapt(run, site, out=local)
    assert cli("monitor", local, march, march, site).status == 0
    result = cli("monitor", local, march, april, "--json", "--plot", tmp_path / "drift.png")
    assert [batch["change"] for batch in json.loads(result.out)["batches"]] == ["none", "images"]
    assert result.status == 1 and (tmp_path / "drift.png").exists()
    assert "under 20" in cli("monitor", local, march, "--baseline", site / "0.png").err


def test_files_of_one_frame_are_an_alarm_with_a_sheet(trained, cli, tmp_path):
    rng = np.random.default_rng(8)
    for name, count in {"site": 30, "dead": 12}.items():
        (tmp_path / name).mkdir()
        for index in range(count):
            image = picture(index % 3, 3, rng) if name == "site" else Image.new("RGB", (16, 16))
            image.save(tmp_path / name / f"{index}.png")
    site, sheet = ("--baseline", tmp_path / "site"), tmp_path / "sheet.png"
    result = cli("monitor", trained("erm").path, tmp_path / "dead", *site, "--sheet", sheet)
    assert result.status == 1 and "12 images show one frame" in result.out and sheet.is_file()


def test_calibrating_an_adapted_run_keeps_no_image_twice_and_few_patients_tell_nothing():
    data = feature_data(120)
    table = data["d"].table.assign(group=[f"p{n // 2}" for n in range(120)])
    local = pyvil.adapt(
        pyvil.train(data, "erm", "d", steps=5), pyvil.Data(table[:80]).with_labels("")
    )
    shipped = pyvil.calibrate(local, pyvil.Data(table[41:]))
    found = pyvil.monitor(shipped, pyvil.Data(data["a"].table.assign(group=["x", "y"] * 60)))
    assert 55 <= found.baseline_images <= 60
    assert (found.batches[0].change, found.batches[0].independent) == ("too-few", 2)
