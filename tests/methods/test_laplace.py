import pytest
import torch
from helpers import TINY, assert_same_weights, feature_data
from torch.nn.functional import cross_entropy

import pyvil
from pyvil.fitting.partition import Partition
from pyvil.training.checkpoints import Checkpoint

FAST = {"steps": 30, "batch_size": 25, "feature_dim": 4, "lr": 0.03, "validations": 1}
FAST |= {"temperature": "validation"}
SITES = ["classifier.weight", "classifier.bias"]


@pytest.fixture(scope="module")
def fitted():
    """A run, and the inputs and labels of its last layer."""
    run = pyvil.train(feature_data(), "erm", "d", **FAST)
    train = Partition.of(feature_data(), ["d"], run.record.config).train
    return run, run.embed(train), torch.tensor(train.codes("label", run.classes))


def posterior(run, **settings):
    """The mean, covariance and prior precision."""
    refined = pyvil.refine(run, feature_data(), "laplace", **settings)
    q = refined.guide.gaussian()
    mean, scale = (torch.cat([each[s].flatten() for s in SITES]) for each in (q.loc, q.scale))
    factor = (
        torch.cat([q.factor[s].flatten(0, -2) for s in SITES]) if q.factor else torch.zeros(1, 1)
    )
    precision = refined.predictor.learner.helpers["laplace.prior_precision"]
    return mean.detach(), (scale.square().diag() + factor @ factor.T).detach(), precision


def test_the_posterior_inverts_autograds_hessian_at_the_best_evidence(fitted):
    run, z, labels = fitted
    mean, covariance, precision = posterior(run)
    torch.testing.assert_close(mean[:12].view(3, 4), run.model.classifier.weight)
    hessian = torch.autograd.functional.hessian(
        lambda w: cross_entropy(z @ w[:12].view(3, 4).T + w[12:], labels, reduction="sum"), mean
    )
    expected = (hessian + precision * torch.eye(15)).inverse()
    torch.testing.assert_close(covariance, expected, rtol=1e-3, atol=1e-4)

    def evidence(tau):
        return -tau * mean.square().sum() - (hessian / tau + torch.eye(15)).logdet()

    assert evidence(precision) > max(evidence(0.95 * precision), evidence(1.05 * precision))
    _, diagonal, _ = posterior(run, laplace_full_up_to=14, laplace_precision=2)
    torch.testing.assert_close(diagonal, (1 / (hessian.diag() + 2)).diag())


def test_it_agrees_with_laplace_torch(fitted):
    import laplace  # It is slow to import.

    run, z, labels = fitted
    _, covariance, precision = posterior(run)
    layer = torch.nn.Linear(4, 3)
    layer.load_state_dict(run.model.classifier.state_dict())
    theirs = laplace.Laplace(
        torch.nn.Sequential(torch.nn.Flatten(), layer), "classification", "last_layer", "full"
    )
    theirs.fit(torch.utils.data.DataLoader(torch.utils.data.TensorDataset(z, labels), 50))
    theirs.optimize_prior_precision("glm", "marglik", n_steps=300)
    torch.testing.assert_close(precision[None], theirs.prior_precision, rtol=1e-3, atol=0)
    torch.testing.assert_close(covariance, theirs.posterior_covariance, rtol=1e-2, atol=1e-4)


@pytest.mark.filterwarnings("ignore::pyvil.PyvilWarning")
@pytest.mark.parametrize("chain", ["vil+laplace", "ptg+laplace", "laplace+ptg", "laplace+laplace"])
def test_it_chains_over_images_and_the_run_reloads(chain, tree, tmp_path):
    options = TINY | {"steps": 4, "classifier_hidden": 5, "draws": 3}
    options |= {"refine_steps": 1} if "ptg" in chain else {}
    run = pyvil.train(tree, chain, "sketch", out=tmp_path, **options)
    again = pyvil.load(tmp_path).predict(pyvil.load_data(tree)["sketch"])
    torch.testing.assert_close(again.probs, run.predictions["sketch"].probs)
    assert again.mutual_information.min() > 0
    assert len(run.posterior().summary()) == len(run.guide.sites)


def test_it_resumes_in_the_middle_of_its_pass(fitted, tmp_path, monkeypatch):
    unbroken, save = pyvil.refine(fitted[0], feature_data(), "laplace"), Checkpoint.save

    def save_then_stop(checkpoint, state):
        save(checkpoint, state)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "is_due", True)
        patch.setattr(Checkpoint, "save", save_then_stop)
        for _ in range(7):  # Six batches, and the end of the stage.
            with pytest.raises(KeyboardInterrupt):
                pyvil.refine(fitted[0], feature_data(), "laplace", out=tmp_path)
    assert_same_weights(pyvil.refine(fitted[0], feature_data(), "laplace", out=tmp_path), unbroken)
