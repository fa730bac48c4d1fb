"""Hidden subgroups are found where they are, and seldom where they are not."""

import json

import numpy as np
import pytest
import torch
from helpers import picture
from PIL import Image

import pyvil
from pyvil.analysis import Prediction, find_weak_spots

pytestmark = pytest.mark.filterwarnings("ignore::pyvil.PyvilWarning")


def scored(labels, is_right, groups=""):
    prediction = Prediction.from_probabilities(np.eye(2)[(labels + ~is_right) % 2], labels)
    prediction.images["group"] = groups
    return prediction


def looks(rng, *kinds):
    """Noise, moved by each of ``kinds``, which gives every image a number."""
    moves = sum(2 * rng.normal(size=(kind.max() + 1, 12))[kind] for kind in kinds)
    return torch.from_numpy(moves + rng.normal(size=moves.shape))


def test_a_planted_subgroup_is_found():
    rng = np.random.default_rng(0)
    labels, kind = rng.integers(2, size=300), rng.integers(3, size=300)
    is_right = rng.random(300) < np.where(kind == 0, 0.66, 0.89)
    (spot,) = find_weak_spots(scored(labels, is_right), looks(rng, labels, kind))
    assert set(spot.images.images["path"].astype(int)) == set(np.flatnonzero(kind == 0))
    assert spot.accuracy == pytest.approx(is_right[kind == 0].mean())
    assert spot.rest_accuracy == pytest.approx(is_right[kind != 0].mean(), abs=0.02)


@pytest.mark.parametrize("cause", ["chance", "a hard class", "hard patients"])
def test_other_causes_of_errors_make_no_subgroup(cause):
    rng, alarms = np.random.default_rng(0), []
    for _ in range(300):
        labels, patients = rng.integers(2, size=120), np.arange(120) // 3
        rates = {
            "a hard class": 0.95 - 0.5 * labels,
            "hard patients": (rng.random(40) < 0.7)[patients],
        }
        groups = patients.astype(str) if cause == "hard patients" else ""
        sample = scored(labels, rng.random(120) < rates.get(cause, 0.8), groups)
        alarms.append(bool(find_weak_spots(sample, looks(rng, labels, patients))))
    # A test at its level of 4% passes this 98 times in 100, and one at 10% fails it 99 times.
    assert sum(alarms) <= 19


def test_check_and_the_report_show_a_sheet(trained, cli, tmp_path):
    rng, run = np.random.default_rng(0), trained("erm")
    for index in range(90):
        (folder := tmp_path / "site" / run.classes[index % 3]).mkdir(parents=True, exist_ok=True)
        blank = Image.fromarray(rng.integers(245, 255, (16, 16, 3), np.uint8))
        (blank if index < 30 else picture(index % 3, 1, rng)).save(folder / f"{index}.png")
    result = cli("check", run.path, tmp_path / "site", "--json", "--sheet", tmp_path / "sheet.png")
    paths = json.loads(result.out)["weak_spots"][0]["paths"]
    assert len(paths) >= 10 and all(int(path[:-4].rpartition("/")[2]) < 30 for path in paths)
    assert Image.open(tmp_path / "sheet.png").width > 1000
    page = pyvil.report(run, tmp_path / "card.html", site=tmp_path / "site").read_text()
    assert "Hidden subgroups" in page and "images that look alike" in page
