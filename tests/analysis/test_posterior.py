import pytest
import torch

import pyvil
from pyvil.analysis import Posterior
from pyvil.guides import MeanFieldGuide, aggregate
from pyvil.models import Classifier, NormalPrior


def test_the_summary_of_a_known_posterior():
    model = Classifier(None, 3, 2, feature_dim=0, prior=NormalPrior(1.0))

    def guide(loc):
        sites = {"classifier.weight": (2, 3), "classifier.bias": (2,)}
        return MeanFieldGuide(
            {n: (torch.full(shape, loc), torch.full(shape, 0.4)) for n, shape in sites.items()}
        )

    domains = {"a": guide(0.7), "b": guide(1.3)}
    row = Posterior(model, aggregate(domains), domains).summary().loc["classifier.weight"]
    kl = torch.distributions.kl_divergence(
        torch.distributions.Normal(1, 0.5), torch.distributions.Normal(0, 1)
    )
    expected = {
        "weights": 6,
        "mean": 1,
        "mean_abs": 1,
        "scale": 0.5,
        "snr": 2,
        "kl": 6 * kl.item(),
        "domain_specificity": 0.36,
    }
    assert row.drop("shape").to_dict() == pytest.approx(expected, rel=1e-5)


def test_draws_go_to_arviz(trained):
    posterior = trained("vil").posterior()
    draws = posterior.to_arviz(2000, ["classifier.bias"]).posterior["classifier.bias"]
    loc, scale = posterior.moments["classifier.bias"]
    assert draws.shape == (1, 2000, 3)
    assert draws.mean(["chain", "draw"]).values == pytest.approx(loc.numpy(), abs=2e-3)
    assert draws.std(["chain", "draw"]).values == pytest.approx(scale.numpy(), rel=0.1)


@pytest.mark.parametrize("method", ["erm", "erm+ptg-lite"])
def test_a_point_model_has_no_posterior(trained, method):
    with pytest.raises(pyvil.PyvilError, match="point weights"):
        trained(method).posterior()
