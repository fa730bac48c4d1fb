import numpy as np
import pytest
from sklearn.model_selection import LeaveOneGroupOut, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import pyvil


def sites():
    rng = np.random.default_rng(0)
    y, domains = np.arange(180) % 3, np.repeat(list("abc"), 60)
    shifts = rng.normal(size=(3, 8)).repeat(60, 0)
    return 4 * np.eye(8)[y] + 0.5 * shifts + rng.normal(size=(180, 8)), y, domains


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_it_passes_scikit_learns_checks():
    check_estimator(pyvil.SiteClassifier())


def test_it_works_in_a_pipeline_that_leaves_sites_out():
    x, y, domains = sites()
    pipeline = make_pipeline(StandardScaler(), pyvil.SiteClassifier())
    params = {"siteclassifier__domains": domains}
    scores = cross_val_score(pipeline, x, y, groups=domains, cv=LeaveOneGroupOut(), params=params)
    assert len(scores) == 3 and scores.min() > 0.85


def test_it_answers_as_the_discriminant_does():
    x, y, domains = sites()
    run = pyvil.train(x, "discriminant", labels=y, domains=domains)
    found = pyvil.SiteClassifier().fit(x, y, domains=domains).predict_proba(x + 1)
    np.testing.assert_allclose(found, run.predict(x + 1).probs, atol=2e-3)
