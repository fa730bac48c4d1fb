"""PTG-Shrink's first step: stop the network from using what the domains disagree on.

PTG widens a weight on which the domains disagree, but goes on using its mean. Compare CSD
(Piratla et al., 2020) and ISR (Wang et al., 2022).
"""

from typing import Any, ClassVar

from pyvil.methods.continuing import Continue, RefineSettings
from pyvil.methods.search import Choice, Space
from pyvil.models.layers import Dense
from pyvil.models.sites import unstable_directions
from pyvil.progress import say
from pyvil.settings import setting


class ShrinkSettings(RefineSettings):
    shrink_tolerance: float = setting(
        0.5, "drop a direction once domains disagree on it by this share of what it tells", gt=0
    )


class Shrink(Continue, name="shrink"):
    """Shrinks those directions of the backbone's features, and fits the head to what is left."""

    settings: ShrinkSettings
    settings_type = ShrinkSettings
    search_space: ClassVar[dict[str, Space]] = {"shrink_tolerance": Choice((0.25, 0.5, 1.0))}
    min_domains = 2
    sets_itself = frozenset({"refine_steps"})

    def pace(self, settings: ShrinkSettings) -> dict[str, Any]:
        # A backbone that trained on would only find another way to those features.
        return {"refine_scope": "none"}

    def prepare(self) -> None:
        super().prepare()
        summary = self.task.summary(self.settings.model_copy(update={"views": 0}))
        read, write = unstable_directions(summary, self.settings.shrink_tolerance)
        removed = (read * write).sum().item()
        say(
            f"The domains disagree on {read.shape[1]} directions; shrinking by {removed:.1f} in all"
        )
        if removed:
            self.learner.model.standardize.shrink(read, write)
            for layer in self.learner.model.modules():
                # What it learnt beside a feature that gave the answer away is mostly noise.
                if type(layer) is Dense and not self.learner.model.linear:
                    layer.reset_parameters()
        else:
            self.settings = self.settings.model_copy(update={"steps": 0})
