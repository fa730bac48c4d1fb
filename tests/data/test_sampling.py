import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pyvil
from pyvil.data.sampling import Sampler
from pyvil.data.splits import split_sources

seeds = st.integers(0, 10**6)


def indexed(labels, domains, groups=None):
    return pyvil.load_data(
        np.zeros((len(labels), 1)), labels=labels, domains=domains, groups=groups
    )


@given(seeds)
def test_a_group_is_never_on_both_sides_even_across_domains(seed):
    rng = np.random.default_rng(seed)
    data = indexed(rng.integers(3, size=200), rng.integers(2, size=200), rng.integers(60, size=200))
    train, validation = split_sources(data, 0.25, seed)
    assert not set(train.table["group"]) & set(validation.table["group"])
    assert len(train) + len(validation) == 200
    assert len(validation) > 15


@given(seeds)
def test_splits_are_stratified_seeded_and_blind_to_other_domains(seed):
    data = indexed(np.tile([0, 0, 0, 1], 20), np.repeat(["a", "b"], 40))
    validation = split_sources(data, 0.2, seed)[1]
    assert validation.counts().to_numpy().tolist() == [[6, 2], [6, 2]]
    assert validation["b"].examples == split_sources(data["b"], 0.2, seed)[1].examples
    assert validation.examples != split_sources(data, 0.2, seed + 1)[1].examples


def test_given_splits_are_kept_and_may_not_cut_a_group():
    data = indexed([0, 1] * 3, ["a"] * 6, list("pqrstu"))
    data.table["split"] = ["train", "train", "val", "val", "test", "test"]
    assert [part.table["group"].tolist() for part in split_sources(data, 0.5, 0)] == [
        ["p", "q"],
        ["r", "s"],
    ]
    data.table["split"] = ["train"] * 4 + ["test"] * 2
    data.table.loc[4, "group"] = "p"
    with pytest.raises(pyvil.PyvilError, match="group 'p'"):
        split_sources(data, 0.5, 0)


@given(seeds, st.integers(2, 200))
def test_every_image_of_an_all_pairs_batch_has_a_target_however_many_classes(seed, classes):
    labels, domains = np.tile(np.arange(classes), 3), np.repeat([0, 1, 2], classes)
    batch = Sampler(labels, domains, False).all_pairs(np.random.default_rng(seed), 30)
    assert len(batch) == 30
    assert all(len(set(domains[batch][labels[batch] == label])) == 3 for label in labels[batch])


@given(seeds, st.lists(st.integers(1, 20), min_size=2, max_size=12), st.integers(1, 40))
def test_an_all_pairs_batch_holds_each_class_to_within_a_set_of_its_share(seed, counts, sets):
    labels = np.tile(np.repeat(np.arange(len(counts)), counts), 2)
    domains = np.repeat([0, 1], sum(counts))
    batch = Sampler(labels, domains, False).all_pairs(np.random.default_rng(seed), 2 * sets)
    drawn = np.bincount(labels[batch], minlength=len(counts)) / 2
    assert np.abs(drawn - sets * np.array(counts) / sum(counts)).max() < 1


def test_small_all_pairs_batches_keep_the_prior_and_let_any_two_classes_meet():
    labels, domains = np.tile([0, 1, 2, 2, 3, 3, 3, 3], 2), np.repeat([0, 1], 8)
    sampler, rng = Sampler(labels, domains, False), np.random.default_rng(0)
    batches = np.array([labels[sampler.all_pairs(rng, 3)] for _ in range(2000)])
    shares = np.bincount(batches.ravel()) / batches.size
    assert shares == pytest.approx([1 / 8, 1 / 8, 1 / 4, 1 / 2], abs=0.02)
    labels = np.arange(16) % 4
    sampler = Sampler(labels, domains, False)
    assert len({frozenset(labels[sampler.all_pairs(rng, 4)]) for _ in range(100)}) == 6


@pytest.mark.parametrize("draw", [Sampler.by_domain, Sampler.all_pairs])
@pytest.mark.parametrize(("balance", "share"), [(False, 0.1), (True, 0.5)])
def test_domains_weigh_alike_and_classes_keep_their_prior_unless_balanced(draw, balance, share):
    labels, domains = (np.arange(1000) % 10 == 0).astype(int), np.repeat([0, 1], [100, 900])
    batch = draw(Sampler(labels, domains, balance), np.random.default_rng(0), 20_000)
    assert domains[batch].mean() == 0.5
    assert labels[batch].mean() == pytest.approx(share, abs=0.015)


def test_an_episode_is_the_papers_on_pacs():
    labels, domains = np.arange(2100) % 7, np.arange(2100) % 3
    batch = Sampler(labels, domains, False).episode(np.random.default_rng(0), 352, 128)
    (source,) = set(domains[batch[:128]])
    cells, counts = np.unique(
        [domains[batch[128:]], labels[batch[128:]]], axis=1, return_counts=True
    )
    assert source not in cells[0]
    assert counts.tolist() == [16] * 14
