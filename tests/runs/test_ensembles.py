import pytest
import torch
from helpers import feature_data, snapshot

import pyvil

FAST = {"steps": 20, "batch_size": 24, "feature_dim": 8, "lr": 0.03, "validations": 1}
FAST |= {"temperature": "validation"}
pytestmark = pytest.mark.filterwarnings("ignore:.*unlike every source")


@pytest.fixture(scope="module")
def runs():
    kinds = [("erm", "d"), ("erm", "d"), ("vil", "c")]
    return [pyvil.train(feature_data(), *kind, seed=n, **FAST) for n, kind in enumerate(kinds)]


def test_it_averages_probabilities_and_counts_disagreement_as_epistemic(runs):
    data = feature_data()["d"]
    each = torch.stack([run.predict(data).probs for run in runs[:2]])
    both, expected = (
        pyvil.ensemble(runs[:2]).predict(data),
        pyvil.Prediction.from_probabilities(each),
    )
    torch.testing.assert_close(both.probs, expected.probs)
    torch.testing.assert_close(both.mutual_information, expected.mutual_information)
    torch.testing.assert_close(pyvil.ensemble(runs[:2]).score(domain="d").probs, both.probs)


@pytest.mark.parametrize("data", [None, feature_data()])
def test_it_scores_no_image_that_any_run_was_fitted_to(runs, data):
    scored = pyvil.ensemble(runs[1:]).score(data)
    assert all(
        "training" not in map(run.record.ledger.pictures.get, scored.images["picture"])
        for run in runs[1:]
    )
    assert (len(scored["d"]), scored.role) == (len(runs[2].predictions["d"]), "source")
    assert pyvil.ensemble(runs[:2]).evaluate(data)["domains"]["d"]["role"] == "held-out"


def test_it_is_saved_and_opened_and_replaces_nothing_unasked(runs, tmp_path):
    together, data = pyvil.ensemble(runs), feature_data()["d"]
    opened = pyvil.ensemble(together.save(tmp_path))
    assert torch.equal(opened.predict(data).probs, together.predict(data).probs)
    before = snapshot(tmp_path)
    for others in (runs[:2], runs[::-1]):
        with pytest.raises(pyvil.PyvilError, match="another folder"):
            pyvil.ensemble(others).save(tmp_path)
    assert snapshot(tmp_path) == before
    assert len(pyvil.ensemble(pyvil.ensemble(runs[1:]).save(tmp_path, overwrite=True)).runs) == 2


def test_it_refuses_what_is_no_ensemble(runs, tmp_path):
    other = pyvil.train(feature_data(classes=2), "erm", **FAST)
    for given, cause in [
        (runs[0], "two runs"),
        ([runs[0], other], "different classes"),
        (tmp_path, "not a saved ensemble"),
    ]:
        with pytest.raises(pyvil.PyvilError, match=cause):
            pyvil.ensemble(given)
