"""What the methods that learn a posterior share: its family, and how fast its scales move."""

from typing import Literal

import torch

from pyvil.guides import Gaussian, GaussianGuide
from pyvil.guides.gaussian import Moments
from pyvil.guides.mean_field import guide_for
from pyvil.settings import Settings, setting


class PosteriorSettings(Settings):
    guide: Literal["mean-field", "low-rank", "point"] = setting(
        "mean-field", "independent weights, low-rank correlations too, or a MAP estimate"
    )
    guide_rank: int = setting(16, "the rank of a low-rank guide", ge=1, le=1024)

    def idle(self) -> dict[str, str]:
        rank = {} if self.guide == "low-rank" else {"guide_rank": "`guide` is not low-rank"}
        return super().idle() | rank


def new_guide(moments: Moments, settings: PosteriorSettings) -> GaussianGuide:
    q = Gaussian.of(moments)
    if settings.guide == "point":
        return guide_for(Gaussian(q.loc))
    rank = settings.guide_rank * (settings.guide == "low-rank")
    for name, scale in q.scale.items() if rank else ():
        # Not zero, where its gradient vanishes, but adding only a hundredth to the variance.
        noise = torch.randn(*scale.shape, rank, device=scale.device)
        q.factor[name] = 0.1 * scale[..., None] * noise / rank**0.5
    return guide_for(q)
