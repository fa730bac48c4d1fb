"""The evidence for a class, shared out over the places of an image."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pyvil.analysis.prediction import Prediction
from pyvil.data.indexing.index import Data
from pyvil.models.backbones.attribution import attribute
from pyvil.models.classifier import Network
from pyvil.models.layers import SiteEffect
from pyvil.models.sharing import twin
from pyvil.progress import progress
from pyvil.runs.predictor import Predictor
from pyvil.training.feed import Feed, probe_image
from pyvil.training.inference import count_draws

_MOST_DRAWS = 8


def heat_maps(predictor: Predictor, data: Data, prediction: Prediction, targets: Tensor) -> Tensor:
    """``[images, draws, rows, columns]``. A map adds up to :func:`_evidence` under its draw."""
    learner, settings = predictor.learner, predictor.settings
    draws = min(count_draws(learner, settings.draws), _MOST_DRAWS)
    batches = [[learner.model.at(each).eval() for each in group] for group in learner.passes(draws)]
    contrasts = _contrasts(prediction, targets).to(learner.device)
    feed = Feed(learner, data, settings.model_copy(update={"cache_pixels": False}), "pixels")
    usual = predictor.sources.model.summary.centre if predictor.sources else torch.zeros(())

    def under(networks: list[Network]) -> Iterator[Tensor]:
        backbone = networks[0].backbone.merged().requires_grad_(False)
        backbone.autocast = None
        maps_of = attribute(backbone, probe_image(settings, learner.device))
        for pixels, contrast in zip((x for b in feed.batches() for x in b.split(1)), contrasts):
            features = backbone(pixels)
            found = [_evidence(each, features, contrast, usual.to(features)) for each in networks]
            totals, directions = (torch.cat(part) for part in zip(*found))
            maps = maps_of(pixels, directions)
            # A map is known up to a constant. This one measures it from an average image.
            yield (maps + ((totals - maps.sum((1, 2))) / maps[0].numel())[:, None, None]).cpu()
            advance(1)

    with progress("Explaining", len(data) * len(batches)) as advance, torch.enable_grad():
        return torch.cat([torch.stack(list(under(each))) for each in batches], dim=1)


def _contrasts(prediction: Prediction, targets: Tensor) -> Tensor:
    """The weights of the logits in the log-odds of each target, near the image."""
    temperature = prediction.calibration.temperature
    is_target = torch.nn.functional.one_hot(targets, len(prediction.classes)).bool()
    rivals = (prediction.raw_log_probs / temperature).masked_fill(is_target, -torch.inf).softmax(1)
    return (is_target.float() - rivals.float()) / temperature


def _evidence(
    network: Network, features: Tensor, contrast: Tensor, usual: Tensor
) -> tuple[Tensor, Tensor]:
    """How far the image's log-odds lie above an average image's, and their slope in the features.

    A head with a ReLU is taken as linear around the image.
    """
    features = features.detach().requires_grad_()
    embedding, network = network.standardize(features), twin(network)
    if isinstance(site := network._modules.get("site_effect"), SiteEffect):
        # How unusual an image is only makes the answer less sure, and speaks for no class.
        contrast = contrast / site.distance(embedding.detach())
        network.site_effect = site = twin(site)
        site.precision, usual = torch.zeros_like(site.precision), usual + site.shift
    log_odds = (network.read_out(embedding)[0] * contrast).sum()
    slope, direction = torch.autograd.grad(log_odds, [embedding, features])
    return (slope * (embedding.detach() - usual)).sum(1), direction
