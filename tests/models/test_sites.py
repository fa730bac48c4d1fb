import pyro
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from pyvil.models import sites
from pyvil.models.discriminant import Discriminant


@pytest.fixture(scope="module")
def world():
    """Four domains of three classes, whose shifts are as large as the gaps between classes."""
    generator = torch.Generator().manual_seed(0)
    means = 2.5 * torch.eye(12)[:3]
    shifts = torch.randn(4, 12, generator=generator)
    shifts[3, :3] = torch.tensor([1.5, -1.0, 0.0])
    y, d = torch.arange(1200) % 3, torch.arange(1200) // 300
    x = means[y] + shifts[d] + torch.randn(1200, 12, generator=generator)
    probe = Discriminant.fit(x[:900], y[:900], d[:900], 3)
    prior = sites.SourcePrior.fit(x[:900], y[:900], d[:900], probe(x[:900]))
    return prior, probe, x[900:], y[900:]


def accuracy(logits, labels):
    return (logits.argmax(1) == labels).float().mean().item()


def test_with_one_domain_the_probe_is_shrunken_lda():
    y = torch.arange(300) % 3
    x = torch.randn(300, 6) @ torch.randn(6, 6) + torch.randn(3, 6)[y]
    oracle = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.5).fit(x, y)
    ours = 2 * Discriminant.fit(x, y, torch.zeros(300).long(), 3)(x)
    torch.testing.assert_close(
        ours.softmax(1), torch.tensor(oracle.predict_proba(x)).float(), atol=0.02, rtol=0
    )


def test_a_class_that_a_domain_lacks_does_not_take_on_domain_effects():
    y, d = torch.tensor([0, 1, 2, 0, 1]), torch.tensor([0, 0, 0, 1, 1])
    means = Discriminant.fit(torch.eye(3)[y] + d[:, None], y, d, 3).means
    torch.testing.assert_close(means - means[0], torch.eye(3) - torch.eye(3)[0], atol=0.02, rtol=0)


def test_the_sites_opinion_of_an_image_leaves_that_image_out(world):
    _, probe, x, _ = world
    neighbours, beliefs = sites._Neighbours(x[:20], probe), torch.rand(20, 3).softmax(1)
    z, others = neighbours.z, beliefs[1:]
    effects = others.T @ z[1:] / (others.sum(0)[:, None] + sites.NO_CLASS_EFFECT)
    wanted = torch.distributions.Normal(effects, 1).log_prob(z[0]).sum(1)
    torch.testing.assert_close(neighbours.opinions(beliefs)[0], wanted - wanted.mean())


def test_without_labels_the_guide_starts_at_the_exact_posterior():
    evidence = torch.zeros(0, 3, 2), torch.zeros(0).long(), torch.tensor([9.0, 2, 0]), torch.ones(2)
    guide = sites.SiteGuide(3)
    # Only at the exact posterior is log p - log q the same for every draw.
    losses = [pyro.infer.Trace_ELBO().loss(sites.site_model, guide, *evidence) for _ in range(5)]
    assert max(losses) - min(losses) < 1e-4


def test_unlabelled_images_undo_a_shift_and_leave_no_trace_in_global_state(world):
    prior, probe, x, y = world
    state = torch.get_rng_state()
    site = sites.infer_site(prior, probe, x)
    assert accuracy(site.effect(probe, x), y) > 0.88 > 0.8 > accuracy(probe(x), y)
    assert torch.equal(state, torch.get_rng_state())
    assert not pyro.get_param_store().keys()


def test_a_site_of_mostly_one_class_is_not_centred_away(world):
    prior, probe, x, y = world
    rows = (y == 2) | (torch.arange(300) < 27)
    x, y = x[rows], y[rows]
    centred = accuracy(probe(x - x.mean(0) + probe.means.mean(0)), y)
    adapted = accuracy(sites.infer_site(prior, probe, x).effect(probe, x), y)
    assert adapted >= accuracy(probe(x), y) > centred


def test_a_few_images_change_little(world):
    prior, probe, x, _ = world
    effect = sites.infer_site(prior, probe, x[:3]).effect
    assert accuracy(effect(probe, x), probe(x).argmax(1)) > 0.97


def test_enough_labels_overrule_the_sources(world):
    prior, probe, x, y = world
    swapped = (y + 1) % 3
    site = sites.infer_site(prior, probe, x[:200], swapped[:200])
    assert accuracy(site.effect(probe, x[200:]), swapped[200:]) > 0.8
