"""What holds of every kind of run, after every step of any sequence.

A new kind of run joins ``worlds.KINDS``, and a new step ``Journey.STEPS``.
"""

import copy
import functools
import html
import io

import numpy as np
import pandas as pd
import pytest
import torch
from contract.worlds import KINDS, world
from helpers import snapshot
from PIL import Image

import pyvil
from pyvil.runs.ensembles import open_any

pytestmark = pytest.mark.filterwarnings("ignore::pyvil.PyvilWarning")
LENGTH = 4


def inputs(table):
    return np.stack(table["x"])


def as_site(table):
    """Images in memory come as ``Data``, and vectors as the table itself."""
    if table["x"].iloc[0].ndim == 1:
        return table
    columns = {"domains": ["site"] * len(table), "groups": table["group"]}
    data = pyvil.load_data(inputs(table), labels=["?"] * len(table), **columns)
    return data.with_labels(table["label"].to_numpy())


def answers(run, table):
    return run.predict(table[["x", "scan"]] if "scan" in table else inputs(table)).to_frame()


def members(run):
    return [member for each in run.questions.values() for member in each.members]


def calibrations(run):
    return [each.calibration for each in run.questions.values()]


def priors(run):
    learners = [member.predictor.learner for member in members(run)]
    own = [sorted(learner.priors) for learner in learners]
    bayesian = [member.posterior() for member in members(run) if member.guide.gaussian().scale]
    return own, [{n: p.stddev.tolist() for n, p in each.priors.items()} for each in bayesian]


class Journey:
    """One run, taken through steps. It remembers what each step was given, and each earlier run."""

    STEPS = ("refine", "adapt", "teach", "mix", "calibrate", "reload", "tamper")

    def __init__(self, kind, seed, folder):
        self.world, self.rng, self.folder = world(kind), np.random.default_rng(seed), folder
        self.run, self.patients = self.world.run, (f"P{7_000 + n}" for n in range(10**6))
        self.probe, self.test = self.new_site(4), self.new_site(15)
        self.spent, self.earlier = self.test[:0], []

    def new_site(self, patients):
        return self.world.site(self.rng, [next(self.patients) for _ in range(patients)])

    def take(self, name):
        """Whether the step could be taken. One that cannot must say so with a ``PyvilError``."""
        before = self.run
        self.earlier.append(
            (before, answers(before, self.probe), copy.deepcopy(calibrations(before)))
        )
        try:
            getattr(self, name)()
        except pyvil.PyvilError:
            assert self.run is before
            return False
        return True

    def derive(self, command, *given, **options):
        """The same call again finds the run finished, and no other folder will take it."""
        out = self.folder / f"step{len(self.earlier)}"
        made = command(self.run, *given, out=out, **options)
        files = snapshot(out)
        again = command(self.run, *given, out=out, **options)
        assert snapshot(out) == files
        pd.testing.assert_frame_equal(answers(again, self.probe), answers(made, self.probe))
        for other in set(self.folder.glob("step*")) - {out}:
            with pytest.raises(pyvil.PyvilError, match="holds"):
                copy.copy(made).save(other)
        for parent, child in zip(members(self.run), members(made)):
            assert list(child.lineage["step"][:-1]) == list(parent.lineage["step"])
            assert not storage(parent) & storage(child)
        self.run = made

    def refine(self):
        first = members(self.run)[0]
        known = self.world.data[first.sources + first.holdout]
        self.derive(pyvil.refine, known, steps=1)
        self.spent = self.test[:0]  # Nothing that a site gave is left in it.

    def adapt(self):
        site = self.new_site(15).assign(label="")
        self.derive(pyvil.adapt, as_site(site), data=self.world.data)

    def teach(self):
        site = self.new_site(12)
        self.derive(pyvil.adapt, as_site(site), data=self.world.data)
        self.spent = pd.concat([self.spent, site])

    def mix(self):
        shares = dict(zip(self.run.classes, self.rng.uniform(0.2, 0.6, 9)))
        self.derive(pyvil.adapt, class_mix=shares, data=self.world.data)

    def calibrate(self):
        site = self.new_site(15)
        shuffled = pyvil.calibrate(self.run, as_site(site.sample(frac=1, random_state=self.rng)))
        self.derive(pyvil.calibrate, as_site(site))
        assert calibrations(shuffled) == calibrations(self.run)
        self.spent = pd.concat([self.spent, site])

    def reload(self):
        self.run = open_any(copy.copy(self.run).save(self.folder / f"copy{len(self.earlier)}"))

    def tamper(self):
        """A user trains the model further, in place."""
        changed = copy.deepcopy(self.run)
        for member in (each.members[0] for each in changed.questions.values()):
            for weight in [*member.model.classifier.parameters(), *member.guide.parameters()]:
                weight.data.mul_(1.01)
        assert "refer" not in answers(changed, self.probe)
        self.run = open_any(changed.save(self.folder / f"changed{len(self.earlier)}"))
        assert all(each.guarantee == "none" for each in calibrations(self.run))

    def check_loading(self):
        loaded = open_any(copy.copy(self.run).save(self.folder / f"saved{len(self.earlier)}"))
        pd.testing.assert_frame_equal(answers(loaded, self.probe), answers(self.run, self.probe))
        assert (calibrations(loaded), priors(loaded)) == (calibrations(self.run), priors(self.run))
        for now, then in zip(members(loaded), members(self.run)):
            pd.testing.assert_frame_equal(now.lineage, then.lineage)
            assert (now.adaptation, now.forecast) == (then.adaptation, then.forecast)

    def check_earlier_runs(self):
        for run, said, calibration in self.earlier:
            pd.testing.assert_frame_equal(answers(run, self.probe), said)
            assert calibrations(run) == calibration

    def check_scoring(self):
        """Neither the pictures that were used count, nor new ones of their patients."""
        again = self.world.site(self.rng, list(self.spent["group"].unique()))
        places = np.arange(len(self.spent)) // self.world.size
        nameless = self.spent.assign(group=[f"alias {n}" for n in places])
        offered = pd.concat([self.test, again, nameless], ignore_index=True)
        verdict = pyvil.check(self.run, as_site(offered))
        shuffled = offered.sample(frac=1, random_state=self.rng).assign(domain="site")
        (scores,) = self.run.evaluate(as_site(shuffled))["domains"].values()
        assert verdict.labels == scores["n"] == len(self.test) // self.world.size
        low, estimate, high = (verdict.accuracy[name] for name in ("low", "estimate", "high"))
        each = scores.get("findings", {"": scores}).values()  # The verdict is that of one of them.
        assert (estimate, [low, high]) in [
            (m["accuracy"], m["intervals"]["accuracy"]) for m in each
        ]
        assert verdict.classes == scores["classes"]


def storage(run):
    parts = [run.model, run.guide, *run.domain_guides.values()]
    tensors = [tensor for part in parts for tensor in part.state_dict().values()]
    tensors += [x for x in vars(run.predictor.reference or run).values() if torch.is_tensor(x)]
    return {tensor.untyped_storage().data_ptr() for tensor in tensors if tensor.numel()}


def journeys():
    """Between them, the kinds take every step from the start, and then seeded ones."""
    for number, kind in enumerate(KINDS):
        steps = np.random.default_rng(number).choice(Journey.STEPS, LENGTH).tolist()
        steps[0] = Journey.STEPS[number % len(Journey.STEPS)]
        yield pytest.param(kind, number, steps, id=f"{kind}: {', '.join(steps)}")


@pytest.mark.parametrize(("kind", "seed", "steps"), list(journeys()))
def test_every_invariant_holds_after_every_step(kind, seed, steps, tmp_path):
    journey = Journey(kind, seed, tmp_path)
    for name in steps:
        is_taken = journey.take(name)
        assert is_taken or (kind == "ensemble" and name in ("refine", "adapt", "teach", "mix"))
        journey.check_loading()
        journey.check_scoring()
    journey.check_earlier_runs()


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    @functools.cache
    def journey(kind):
        found = Journey(kind, 0, tmp_path_factory.mktemp("shipped"))
        assert found.take("teach") and found.take("calibrate")
        return found

    return journey


@pytest.mark.parametrize("kind", ["combined", "format 3", "Bayesian backbone", "findings"])
def test_the_export_answers_as_predict_does(shipped, kind, tmp_path):
    import onnxruntime

    journey = shipped(kind)
    x, expected = inputs(journey.test), journey.run.predict(inputs(journey.test))
    feed = {"pixels": x.transpose(0, 3, 1, 2) / 255} if journey.world.is_images else {"features": x}
    session = onnxruntime.InferenceSession(
        pyvil.export(journey.run, tmp_path / "m.onnx", None, True)
    )
    probs, _, _, sets, refer, novelty, _ = session.run(None, {n: np.float32(feed[n]) for n in feed})
    np.testing.assert_allclose(probs, expected.probs, atol=1e-4)
    np.testing.assert_allclose(novelty, expected.novelty, atol=0.02)
    assert (sets == expected.sets.numpy()).all() and (refer == expected.referred.numpy()).all()


def test_the_service_answers_as_predict_does(shipped):
    from fastapi.testclient import TestClient

    journey, uploads = shipped("Bayesian backbone"), []
    for pixels in journey.probe["x"]:
        Image.fromarray(pixels).save(content := io.BytesIO(), "png")
        uploads.append(("image", content.getvalue()))
    client = TestClient(pyvil.create_app(journey.run), base_url="http://localhost")
    found = pd.DataFrame(client.post("/predict/batch", files=uploads).json())
    expected = answers(journey.run, journey.probe).drop(columns=["path", "prediction_set"])
    pd.testing.assert_frame_equal(found[expected.columns], expected, check_dtype=False, atol=1e-5)


def test_the_card_says_what_check_says_whatever_the_order_of_the_rows(shipped, tmp_path):
    journey = shipped("format 3")
    site = pd.concat([journey.new_site(40), journey.spent], ignore_index=True)
    page = pyvil.report(journey.run, tmp_path / "card.html", site=site[::-1]).read_text()
    reasons = pyvil.check(journey.run, site).reasons
    assert any("not scored" in reason for reason in reasons)
    assert all(reason in html.unescape(page) for reason in reasons)


def test_steps_in_another_order_make_another_run(tmp_path):
    journey = Journey("default", 0, tmp_path)
    run, first, second = journey.run, journey.new_site(12), journey.new_site(15)
    pyvil.calibrate(pyvil.adapt(run, first), second, out=tmp_path / "shipped")
    with pytest.raises(pyvil.PyvilError, match="other steps"):
        pyvil.adapt(pyvil.calibrate(run, second), first, out=tmp_path / "shipped")
    lineage = pyvil.load(tmp_path / "shipped").lineage
    assert lineage[["step", "labels"]].to_numpy().tolist()[1:] == [["adapt", 24], ["calibrate", 30]]
