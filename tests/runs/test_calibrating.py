import json

import pytest
from helpers import assert_same_weights, feature_data

import pyvil
from pyvil.analysis import fit_temperature

FAST = {"steps": 40, "batch_size": 24, "feature_dim": 16, "lr": 0.02}


@pytest.fixture(scope="module")
def data():
    return feature_data(count=600, width=3)


@pytest.fixture(scope="module")
def run(data):
    return pyvil.train(data, "vil", "d", **FAST, temperature="validation")


def test_the_validation_temperature_comes_from_the_saved_source_predictions(run):
    sources = run.predictions.select(run.predictions.images["role"] == "source")
    wanted = fit_temperature(sources.raw_log_probs, sources.labels, spread=0.5)
    assert run.calibration.temperature == pytest.approx(wanted, rel=1e-4)


def test_holding_out_sources_later_gives_the_temperature_that_training_would_have(run, data):
    trained = pyvil.train(data, "vil", "d", **FAST, temperature="domains")
    later = pyvil.calibrate(run, data, on="domains")
    assert later.calibration.temperature == pytest.approx(trained.calibration.temperature)
    assert later.calibration.temperature != pytest.approx(run.calibration.temperature)
    assert_same_weights(later, trained)


def test_passing_the_training_data_does_not_let_the_held_out_domain_in(run, data):
    assert pyvil.calibrate(run, data).calibration == pyvil.calibrate(run).calibration
    assert run.calibration.coverage is None


def test_images_of_the_new_site_calibrate_and_are_no_longer_scored(run, data, tmp_path):
    pyvil.calibrate(run, data, domain="d", images=200, coverage=0.97, max_error=0.15, out=tmp_path)
    calibrated = pyvil.load(tmp_path)
    saved, fresh = (calibrated.evaluate(source)["domains"]["d"] for source in (None, data))
    assert calibrated.calibration.fitted_on == "site"
    assert saved["n"] == fresh["n"] == 400
    assert saved["set_coverage"] == pytest.approx(0.97, abs=0.03)
    assert 1 < saved["set_size"] < 3
    assert saved["error_when_kept"] < 0.15 < 1 - saved["accuracy"]

    table = calibrated.predict(data["d"]).to_frame()
    assert all(
        top in json.loads(members)
        for top, members in zip(table["prediction"], table["prediction_set"])
    )
    table = table[table["novelty"] <= 0.99]
    assert (
        table.loc[table["refer"], "confidence"].max()
        < table.loc[~table["refer"], "confidence"].min()
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"coverage": 90}, "between 0 and 1"),
        ({"on": "site"}, "no new site"),
        ({"domain": "a"}, "source domain"),
        ({"on": "test"}, "unknown"),
    ],
)
def test_bad_input(run, data, options, message):
    with pytest.raises(pyvil.PyvilError, match=message):
        pyvil.calibrate(run, data, **options)


def test_other_images_of_the_calibration_patients_are_not_scored(run):
    site = feature_data(count=60, width=3, domains="e", seed=1)
    site.table["group"] = [f"patient {index // 6}" for index in range(60)]
    with pytest.warns(pyvil.PyvilWarning, match="too few"):
        calibrated = pyvil.calibrate(run, site, images=1, max_error=0.99)
    assert len(calibrated.score(site)) == 54


@pytest.mark.filterwarnings("ignore:.*too few")
def test_a_site_is_read_as_adapt_reads_it(trained, own_tree):
    run, site = trained("erm"), own_tree / "sketch"
    (site / "rows").rename(site / "unlabelled")
    assert pyvil.calibrate(run, site).calibration.images == 20
    for file in list(site.glob("*/*.png")):
        (patient := file.with_name(f"patient {int(file.stem) % 2}")).mkdir(exist_ok=True)
        file.rename(patient / file.name)
    assert pyvil.calibrate(run, site).calibration.images == 20


def test_a_class_in_another_spelling_is_not_counted_as_errors(run, data):
    site = pyvil.Data(data["d"].table.assign(label=lambda table: table["label"] + ".0"))
    accuracy = run.predictions["d"].metrics()["accuracy"]
    assert pyvil.calibrate(run, site).calibration.accuracy == pytest.approx(accuracy)
    assert run.score(site).metrics()["accuracy"] == pytest.approx(accuracy)
