"""A site's images as witnesses for each other."""

import torch
from torch import Tensor

from .hierarchy import SiteModel, in_order


class Neighbours:
    """What the other images of a site say of each one, with the class effects integrated out."""

    def __init__(self, embeddings: Tensor, sources: SiteModel) -> None:
        self.centre, self.root = embeddings.mean(0), sources.noise_root
        self.priors = priors = sources.priors
        whitened = torch.linalg.solve_triangular(
            self.root, (embeddings - self.centre).T, upper=False
        )
        self.left, self.values, self.right = torch.linalg.svd(whitened.T, full_matrices=False)
        variances = self.values.square() / len(embeddings)
        self.ridge = priors.site_ridge * variances.sum() / len(self.centre) + 1e-9
        self.z = self.left * self.values / (variances + self.ridge).sqrt()

    def opinions(self, beliefs: Tensor) -> Tensor:
        """``z·m − |m|²/2``, where m is a class effect's posterior mean given all other images."""
        totals = self.z.T @ beliefs
        products, own = self.z @ totals, self.z.square().sum(1, keepdim=True) * beliefs
        sizes = beliefs.sum(0) - beliefs + self.priors.effect_images
        squares = totals.square().sum(0) - beliefs * (2 * products - own)
        logits = (products - own) / sizes - squares / sizes.square() / 2
        usual = logits.mean(0)  # Among grades, an image's opinion is one score.
        if order := self.priors.order:
            logits = usual + in_order((logits - usual).T, torch.ones_like(usual), order).T
        return logits - logits.mean(1, keepdim=True)

    def linear(self, opinions: Tensor) -> tuple[Tensor, Tensor]:
        """The linear map that comes closest to these opinions, to serve any image of the site.

        The class effects themselves would count each of these images as a witness for itself.
        """
        smoothing = self.priors.smoothing * len(opinions) * self.ridge
        gain = self.values / (self.values.square() + smoothing)
        slopes = self.right.T @ (gain[:, None] * (self.left.T @ opinions))
        weight = torch.linalg.solve_triangular(self.root.T, slopes, upper=True).T
        return weight, opinions.mean(0) - weight @ self.centre
