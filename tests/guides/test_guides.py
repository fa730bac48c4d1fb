import copy
import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro.infer.autoguide import AutoNormal

from pyvil.guides import AutoGuideAdapter, MeanFieldGuide, PointGuide, aggregate, aggregate_points

seeds, counts = st.integers(0, 10**6), st.integers(1, 5)


def model():
    pyro.sample("layer.w", dist.Normal(torch.zeros(4), 1).to_event(1))


def random_guide(offset=0.0, spread=1.0):
    return MeanFieldGuide(
        {"layer.w": (offset + spread * torch.randn(4), spread * (torch.rand(4) + 0.05))}
    )


@given(seeds, counts)
def test_the_aggregate_has_the_moments_of_samples_from_the_mixture(seed, count):
    torch.manual_seed(seed)
    guides = [random_guide() for _ in range(count)]
    draws = torch.cat([dist.Normal(*g.moments()["layer.w"]).sample((40_000,)) for g in guides])
    loc, scale = aggregate(guides).moments()["layer.w"]
    torch.testing.assert_close(loc, draws.mean(0), atol=0.025, rtol=0)
    torch.testing.assert_close(scale, draws.std(0), atol=0, rtol=0.025)


@given(seeds, counts)
def test_identical_guides_aggregate_to_themselves(seed, count):
    torch.manual_seed(seed)
    guide = random_guide()
    torch.testing.assert_close(aggregate([copy.deepcopy(guide)] * count).moments(), guide.moments())


@given(seeds, st.sampled_from([0.0, 1.0, 1e4]), st.sampled_from([1e-7, 1e-3, 100.0]))
def test_the_variance_is_never_below_the_guides_own(seed, offset, spread):
    torch.manual_seed(seed)
    guides = [random_guide(offset, spread) for _ in range(3)]
    within = torch.stack([guide.moments()["layer.w"][1] ** 2 for guide in guides]).mean(0)
    assert (aggregate(guides).moments()["layer.w"][1] ** 2 >= within * 0.999).all()


def test_aggregation_stays_on_the_guides_device():
    # A meta tensor has no values, so any trip through the host would raise.
    merged = aggregate([random_guide().to("meta"), random_guide().to("meta")])
    assert {parameter.device.type for parameter in merged.parameters()} == {"meta"}


def test_stock_autonormals_aggregate_with_our_guides():
    stock = AutoNormal(model, init_scale=0.3)
    stock()
    ours = MeanFieldGuide({"layer.w": (torch.full((4,), 0.8), torch.full((4,), 0.3))})
    loc, scale = aggregate({"a": stock, "b": ours}).moments()["layer.w"]
    torch.testing.assert_close((loc, scale), (torch.full((4,), 0.4), torch.full((4,), 0.5)))


def test_autonormals_that_share_storage_are_refused_and_adapted_ones_share_none():
    first, second = AutoNormal(model), AutoNormal(model)
    with pytest.raises(ValueError, match="no parameters yet"):
        aggregate([first, second])
    first(), second()
    with pytest.raises(ValueError, match="share their parameters"):
        aggregate([first, second])
    adapted = [AutoGuideAdapter(AutoNormal(model)) for _ in range(2)]
    assert len({next(guide.parameters()).data_ptr() for guide in [first, *adapted]}) == 3


@pytest.mark.parametrize(("site", "size"), [("other", 4), ("layer.w", 5)])
def test_guides_whose_sites_differ_are_refused(site, size):
    with pytest.raises(ValueError, match=f"sites differ.*{site}"):
        aggregate([random_guide(), MeanFieldGuide({site: (torch.zeros(size), torch.ones(size))})])


def test_our_guide_copies_and_loads_before_its_first_call():
    guide, other = random_guide(), random_guide()
    twin = copy.deepcopy(guide)
    twin.load_state_dict(other.state_dict())
    torch.testing.assert_close(twin.moments(), other.moments())
    assert not torch.equal(guide.median()["layer.w"], other.median()["layer.w"])


def test_ptg_lite_drops_the_weights_on_which_domains_disagree():
    guides = [
        PointGuide({"w": torch.tensor(w)}) for w in ([1.0, 1.0, -2.0, 0.0], [1.1, 2.0, -2.1, 0.0])
    ]
    weights, share = aggregate_points(guides, beta=0.1)
    torch.testing.assert_close(weights["w"], torch.tensor([1.05, 0.0, -2.05, 0.0]))
    assert share == 0.25
    assert aggregate_points(guides, math.inf)[1] == 0
