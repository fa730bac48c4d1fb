"""What a run has found out about a site, as values that JSON can hold."""

from dataclasses import dataclass, field

from pyvil.errors import listing


@dataclass(frozen=True)
class Adaptation:
    """All that a site has given to :func:`pyvil.adapt`, and what came of it."""

    site: str
    images: int
    labels: int
    #: How many of the labels were of images that :func:`pyvil.suggest` had picked.
    picked: int
    #: Each class's share of the site: as stated if ``mix_given``, and otherwise as predicted.
    mix: dict[str, float]
    mix_given: bool
    #: From 0, for a site like the sources or of few images, to 1.
    strength: float
    #: The share of the site's images whose predicted class changed.
    changed: float
    #: Cross-validated on the labels that were not picked: ``n``, ``accuracy``, ``low``, ``high``
    #: and the ``unadapted`` accuracy.
    score: dict[str, float] | None = None
    #: The variance of the site's shift, relative to that of one class's images.
    shift_variance: float | None = None
    #: Where it held back, and why.
    notes: list[str] = field(default_factory=list)
    #: How many more labels were of a random sample from ``suggest``, and were left to test it.
    withheld: int = 0
    #: How many of the labels follow the run's referrals, or were sought out as examples.
    chosen: int = 0
    #: How many of the images the run had from earlier adaptations.
    remembered: int = 0

    @property
    def given(self) -> str:
        """What the site gave, in words."""
        if not self.images:
            return "a class mix"
        labels = f"{self.labels:,} of them labelled" if self.labels else "none of them labelled"
        return f"{self.images:,} images, {labels}" + (
            ", and their class mix" if self.mix_given else ""
        )

    def __str__(self) -> str:
        shares = sorted(self.mix.items(), key=lambda item: -item[1])
        mix = listing([f"{name} ({share:.0%})" for name, share in shares], 8)
        lines = [
            f"Adapted to {self.given}."
            + (f" It had {self.remembered:,} of them from before." if self.remembered else "")
            + (f" {self.changed:.0%} of their predictions changed." if self.images else ""),
            f"{'Stated' if self.mix_given else 'Predicted'} class mix: {mix}.",
        ]
        if self.score:
            lines.append(
                "Cross-validated accuracy on {n:,} labels: {accuracy:.1%} (95% interval {low:.1%} "
                "to {high:.1%}), against {unadapted:.1%} before.".format(**self.score)
            )
        if self.withheld:
            lines.append(f"The {self.withheld:,} labels of the random sample are left to test it.")
        elif not self.score:
            kind = "random labels" if self.labels else "labels"
            lines.append(f"Without {kind} its accuracy at the site is unknown.")
        return "\n".join(lines)
