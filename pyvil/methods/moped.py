"""Making a trained featurizer Bayesian (MOPED), and training on: after ERM, ERM-Bayesian."""

from typing import Any, ClassVar, Literal

from pyvil.guides import MeanFieldGuide
from pyvil.methods.continuing import Continue, RefineSettings
from pyvil.methods.search import Space
from pyvil.methods.variational import PosteriorSettings, new_guide
from pyvil.models import NormalPrior
from pyvil.settings import SCALE, setting


class BayesianSettings(RefineSettings, PosteriorSettings):
    bayesian_steps: int | None = setting(
        None, "steps after turning Bayesian; by default, as refine_steps", ge=0, le=10**8
    )
    delta: float = setting(0.05, "δ: a weight w starts with the posterior scale δ·|w|", **SCALE)
    min_scale: float = setting(1e-5, "the floor of that scale", **SCALE)
    moped_prior: Literal["trained", "zero"] = setting(
        "trained", "centre the Normal prior on the trained weights (App. E) or on zero (§3.1)"
    )
    moped_prior_scale: float = setting(1.0, "the scale of that prior", **SCALE)
    moped_kl: float = setting(0.01, "weight of the KL to that prior, as a multiple of 1/N", ge=0)


class Bayesian(Continue, name="bayesian"):
    """Gives every point weight of the featurizer a posterior, then repeats the first method."""

    settings: BayesianSettings
    settings_type = BayesianSettings
    search_space: ClassVar[dict[str, Space]] = {}
    sets_itself = frozenset({"steps", "select", "validations"})
    starts_posterior = BayesianSettings.model_fields.keys() - RefineSettings.model_fields.keys()

    def pace(self, settings: BayesianSettings) -> dict[str, Any]:
        steps = (
            settings.refine_steps if settings.bayesian_steps is None else settings.bayesian_steps
        )
        return {"steps": steps, "select": "last", "validations": 1}

    def prepare(self) -> None:
        super().prepare()
        s, learner = self.settings, self.learner
        adapters, names = learner.make_adapters_bayesian(s), learner.featurizer_weights()
        if not (adapters or names):  # VIL brings its own posterior.
            self.settings = s.model_copy(update={"steps": 0})
            return
        if s.tuning.part != "adapters":
            learner.kl_weight["backbone"] = s.moped_kl
        if any(not name.startswith("backbone.") for name in names):
            learner.kl_weight["features"] = s.moped_kl
        prior = NormalPrior(s.moped_prior_scale, centred=s.moped_prior == "trained")
        start = MeanFieldGuide.from_weights(
            learner.make_bayesian(names, prior), s.delta, s.min_scale
        )
        learner.add_sites(new_guide(adapters | start.moments(), s))
