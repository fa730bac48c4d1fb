"""The model of sites, against NUTS, scikit-learn and data that was drawn from it."""

import math
from dataclasses import replace

import numpy as np
import pyro
import pytest
import torch
from pyro.infer import MCMC, NUTS
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from pyvil.models import SiteModel, SitePriors, Summary, site_model
from pyvil.models.sites import infer_site
from pyvil.models.sites.hierarchy import gaussian_parts, usual_mix, whitened_cells
from pyvil.models.sites.neighbours import Neighbours


def drawn(sites=6, width=24, size=150, shift=0.6, effect=0.25, concentration=8.0, gap=1.0):
    """Each site's features and labels, as the model tells it, but with correlated noise."""
    means, mixing = gap * torch.randn(3, width), torch.eye(width) + torch.randn(width, width) / 10
    for _ in range(sites):
        mix = torch.distributions.Dirichlet(torch.full([3], concentration / 3)).sample()
        y = torch.multinomial(mix, size, replacement=True)
        cells = means + shift * torch.randn(width) + effect * torch.randn(3, width)
        yield (cells[y] + torch.randn(size, width)) @ mixing, y


def summary_of(sites):
    return Summary.total(Summary.of(str(name), x, y, 3) for name, (x, y) in enumerate(sites))


def accuracy(logits, labels):
    return (logits.argmax(1) == labels).float().mean().item()


def test_summaries_add_up_in_any_order_and_any_parts():
    (x, y), (u, v) = drawn(2, 5)
    whole = Summary.of("a", x, y, 3) + Summary.of("b", u, v, 3)
    parts = Summary.of("a", x[100:], y[100:], 3) + Summary.of("b", u, v, 3)
    parts = Summary.of("a", x[:100], y[:100], 3) + parts
    for name in ("counts", "means", "scatter"):
        torch.testing.assert_close(getattr(parts, name), getattr(whole, name), atol=1e-3, rtol=0)
    cells = [
        rows[labels == c].numpy() for rows, labels in [(x, y), (u, v)] for c in labels.unique()
    ]
    wanted = sum(len(cell) * np.cov(cell.T, ddof=0) for cell in cells) / (300 - len(cells))
    np.testing.assert_allclose(whole.within, wanted, atol=1e-4)


def test_the_scales_are_recovered_from_data_that_the_model_drew():
    model = SiteModel.fit(summary_of(drawn(sites=30)))
    assert model.scale("shift_scale") == pytest.approx(0.6, rel=0.1)
    assert model.scale("effect_scale") == pytest.approx(0.25, rel=0.1)
    assert model.scale("concentration") == pytest.approx(8, rel=0.5)


def test_the_scales_agree_with_nuts_on_the_model_with_nothing_integrated_out():
    summary = summary_of(drawn(sites=4, width=4, size=60, effect=0.5))
    counts, means = whitened_cells(summary)
    chain = MCMC(NUTS(site_model, max_tree_depth=4), 200, 100, disable_progbar=True)
    chain.run(counts.float(), means.float(), SitePriors())
    for name, (mean, scale) in SiteModel.fit(summary).log_scales.items():
        draws = chain.get_samples()[f"log_{name}"]
        assert mean == pytest.approx(draws.mean().item(), abs=0.6 * scale)
        assert scale == pytest.approx(draws.std().item(), rel=0.35)


def test_collapsing_gives_the_marginal_density_of_the_cell_means():
    counts, means = torch.tensor([[9.0, 4, 0], [2, 7, 5]]).double(), torch.randn(2, 3, 2).double()
    site, label = (counts > 0).nonzero().T
    differences = []
    for shift, effect in [(0.3, 0.1), (1.5, 0.7)]:
        logs = {"log_shift_scale": shift, "log_effect_scale": effect, "log_concentration": 5.0}
        given = pyro.condition(site_model, {n: torch.tensor(x).log() for n, x in logs.items()})
        trace = pyro.poutine.trace(given).get_trace(counts, means, SitePriors(), True)
        ours = trace.log_prob_sum(lambda name, _: not name.startswith("log_"))
        covariance = 30.0**2 * (label[:, None] == label) + shift**2 * (site[:, None] == site)
        covariance = covariance + (effect**2 + 1 / counts[site, label]).diag()
        exact = torch.distributions.MultivariateNormal(torch.zeros(5).double(), covariance)
        differences.append((ours - exact.log_prob(means[site, label].T).sum()).item())
    assert differences[0] == pytest.approx(differences[1], abs=1e-2)


def test_without_site_covariance_the_discriminant_is_lda():
    ((x, _),), y = drawn(1, 6, 300), torch.arange(300) % 3
    x = x + torch.randn(3, 6)[y]
    weight, bias = SiteModel.fit(summary_of([(x, y)])).discriminant(torch.zeros(6, 6))
    wanted = LinearDiscriminantAnalysis().fit(x, y).predict_proba(x)
    np.testing.assert_allclose((x @ weight.T + bias).softmax(1), wanted, atol=0.01)


def test_a_class_that_a_site_lacks_does_not_take_on_the_others_shifts():
    counts = torch.tensor([[50.0, 50, 50], [50, 50, 0]]).double()
    means = (torch.eye(3) + torch.tensor([0.0, 1])[:, None, None]).double()
    found = gaussian_parts(counts, means, 10.0, 0.01).class_mean.float()
    torch.testing.assert_close(found - found[0], torch.eye(3) - torch.eye(3)[0], atol=0.01, rtol=0)


def test_the_mix_is_the_sources_where_they_agree_and_more_even_where_they_differ():
    def expected(*counts):
        sites = [(torch.randn(sum(n), 2), torch.arange(2).repeat_interleave(n)) for n in counts]
        parts = (Summary.of(str(name), x, y, 2) for name, (x, y) in enumerate(sites))
        return SiteModel.fit(Summary.total(parts)).mix[1].item()

    agreeing = expected(*[torch.tensor([285, 15])] * 3)
    assert agreeing == pytest.approx(0.05, abs=0.01)
    assert expected(*map(torch.tensor, [[300, 0], [300, 0], [255, 45]])) > agreeing + 0.01
    assert usual_mix(torch.tensor([[95.0, 5]]), math.exp(20))[1] == pytest.approx(0.055, abs=0.001)


@pytest.fixture(scope="module")
def world():
    """Three sources, and a fourth site whose shift is as large as the gaps between classes."""
    generator = torch.Generator().manual_seed(0)
    means, shifts = 2.5 * torch.eye(12)[:3], torch.randn(4, 12, generator=generator)
    shifts[:3] *= 0.5
    shifts[3, :3] = torch.tensor([1.5, -1.0, 0.0])
    y = torch.arange(300) % 3
    *sources, x = (means[y] + each + torch.randn(300, 12, generator=generator) for each in shifts)
    model = SiteModel.fit(summary_of([(each, y) for each in sources]))
    weight, bias = model.discriminant(torch.zeros(12, 12))

    def classify(x):
        return x @ weight.T + bias

    def adapted(x, labels=None):
        effect = infer_site(model, classify, x, classify(x).softmax(1), labels).effect
        return lambda x: effect(classify(x - effect.shift), x)

    return model, classify, adapted, x, y


def test_the_sites_opinion_of_an_image_leaves_that_image_out(world):
    model, _, _, x, _ = world
    neighbours = Neighbours(x[:20], model)
    z, beliefs = neighbours.z, torch.rand(20, 3).softmax(1)
    effects = beliefs[1:].T @ z[1:] / (beliefs[1:].sum(0)[:, None] + 35)
    wanted = torch.distributions.Normal(effects, 1).log_prob(z[0]).sum(1)
    torch.testing.assert_close(neighbours.opinions(beliefs)[0], wanted - wanted.mean())


def test_a_site_can_keep_its_doubt_about_distant_images(world):
    model, classify, adapted, x, _ = world
    doubting = replace(model, priors=replace(model.priors, leftover_distance_doubt=1.0))
    effect = infer_site(doubting, classify, x, classify(x).softmax(1)).effect
    odd = x.mean(0) + 5 * (x - x.mean(0))
    assert effect.distance(x).median() == 1 and effect.distance(odd).median() > 10
    assert (
        effect(classify(odd - effect.shift), odd).std(1).mean() < adapted(x)(odd).std(1).mean() / 5
    )


def test_unlabelled_images_undo_a_shift_and_a_few_change_little(world):
    _, classify, adapted, x, y = world
    assert accuracy(adapted(x)(x), y) > 0.88 > 0.8 > accuracy(classify(x), y)
    assert accuracy(adapted(x[:3])(x), classify(x).argmax(1)) > 0.9


def test_a_site_of_mostly_one_class_is_not_centred_away(world):
    model, classify, adapted, x, y = world
    rows = (y == 2) | (torch.arange(300) < 27)
    x, y = x[rows], y[rows]
    centred = accuracy(classify(x - x.mean(0) + model.parts.class_mean.mean(0)), y)
    assert accuracy(adapted(x)(x), y) >= accuracy(classify(x), y) > centred


def test_enough_labels_overrule_the_sources_and_leave_no_trace_in_global_state(world):
    _, _, adapted, x, y = world
    swapped, state = (y + 1) % 3, torch.get_rng_state()
    assert accuracy(adapted(x[:200], swapped[:200])(x[200:]), swapped[200:]) > 0.8
    assert torch.equal(state, torch.get_rng_state())
    assert not pyro.get_param_store().keys()


def test_two_scanners_are_found_and_not_taken_for_classes(world):
    model, classify, adapted, x, y = world
    look = torch.tensor([1.0, -1.0, 0.0] + [1.5] * 9)
    mixed = x + look * (torch.arange(300) % 2 * 2 - 1)[:, None]
    for images, count in [(x, 1), (mixed, 2)]:
        assert infer_site(model, classify, images, classify(images).softmax(1)).scanners == count
    assert accuracy(adapted(mixed)(mixed), y) > max(0.85, accuracy(classify(mixed), y) + 0.1)


def test_a_shifted_site_of_one_class_stays_unsure_until_it_has_labels(world):
    model, classify, _, x, y = world

    def fitted(x, labels=None):
        return infer_site(model, classify, x, classify(x).softmax(1), labels)

    alone, labels = fitted(x[y == 1]), torch.tensor([1] * 12 + [-1] * 88)
    assert alone.ambiguity > 0.7 and alone.doubt > 2 and alone.strength < 0.3
    assert fitted(x[y == 1], labels).ambiguity < 0.1
    assert fitted(x).ambiguity == 0
