"""What of a backbone trains, and what follows from that."""

from dataclasses import dataclass
from typing import Literal

#: From the least that can train to the most.
Part = Literal["none", "adapters", "last", "all"]


@dataclass(frozen=True)
class Tuning:
    """Nothing; low-rank additions to the last stages; the last stage itself; or everything."""

    part: Part = "none"
    #: Otherwise BatchNorm keeps its statistics and its weights.
    live_batchnorm: bool = False
    #: Whether each step alters its images anew, so that nothing after the pixels can be cached.
    augments: bool = False

    @property
    def trains(self) -> bool:
        """Whether training moves the features."""
        return self.part != "none"

    @property
    def rewrites(self) -> bool:
        """Whether the pretrained weights themselves change."""
        return self.part in ("last", "all")

    @property
    def is_frozen(self) -> bool:
        """Whether an image has the same features at every step."""
        return not (self.trains or self.augments)

    @property
    def takes_views(self) -> bool:
        """Whether fixed views of the images, and a model of sites, can be kept beside it."""
        return not (self.rewrites or self.augments)
