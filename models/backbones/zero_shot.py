"""A vision-language model's zero-shot classifier, and how far labels bear it out."""

import json
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from .families import quiet_transformers
from .repositories import Repository


@torch.no_grad()
def zero_shot_weights(repository: Repository, texts: Sequence[str], features: Tensor) -> Tensor:
    """``[texts, width]``, such that ``features @ weights.T`` are CLIP's or SigLIP's own logits.

    The model divides each image's embedding by its length. To stay linear, we divide by the mean
    length among ``features``, which leaves the order of an image's logits as it is.
    """
    from transformers import AutoModel, AutoTokenizer, PreTrainedTokenizerFast

    is_siglip = repository.config()["model_type"].startswith("siglip")
    # SigLIP 2 was trained on lower case, but its checkpoints name a class that keeps capitals.
    texts = [text.lower() for text in texts] if is_siglip else texts
    named = json.loads((repository.folder / "tokenizer_config.json").read_bytes())
    # The first SigLIP's own class would need sentencepiece, and gives the same tokens.
    is_first = named.get("tokenizer_class") == "SiglipTokenizer"
    with quiet_transformers():
        tokenizer = (PreTrainedTokenizerFast if is_first else AutoTokenizer).from_pretrained(
            repository.folder, trust_remote_code=False
        )
        model = AutoModel.from_pretrained(repository.folder, dtype=torch.float32)
    length = model.config.text_config.max_position_embeddings
    # SigLIP reads its last position, so it must be padded as in its training.
    tokens = tokenizer(list(texts), padding="max_length", max_length=length, truncation=True)
    embeddings = model.text_model(torch.tensor(tokens["input_ids"])).pooler_output
    weights = functional.normalize(getattr(model, "text_projection", nn.Identity())(embeddings))
    if hasattr(model, "visual_projection"):  # CLIP's shared space lies one linear map further on.
        weights = weights @ model.visual_projection.weight
        features = model.visual_projection(features)
    return weights * model.logit_scale.exp() / features.norm(dim=1).mean()


def fit_trust(logits: Tensor, labels: Tensor) -> float:
    """The posterior median of τ in ``label ~ softmax(τ · logits)``, or 0 if the names are idle.

    Three accounts start out equally likely. The names mean their classes, and τ is uniform up to
    1, the model's own confidence. Or they say nothing: τ = 0. Or they tell the images apart, as
    any text does a little, but any order of them would be as apt. Without the third, a name that
    suits one class by luck would count once for each of its images.
    """
    logits, classes = logits.double(), logits.shape[1]
    grid = torch.linspace(0.01, 1, 100, dtype=torch.float64)
    normalisers = torch.stack([(trust * logits).logsumexp(1).sum() for trust in grid])
    totals = logits.new_zeros(classes, classes).index_add_(0, labels, logits)

    def log_likelihood(orders: Tensor) -> Tensor:
        """``[..., grid]``, if class k had the name ``orders[..., k]``."""
        return totals[torch.arange(classes), orders].sum(-1, keepdim=True) * grid - normalisers

    def log_mean(values: Tensor) -> float:
        return float(values.flatten().logsumexp(0)) - math.log(values.numel())

    as_named = log_likelihood(torch.arange(classes))
    shuffles = torch.rand(10_000, classes, generator=torch.Generator().manual_seed(0)).argsort()
    rivals = [log_mean(log_likelihood(shuffles)), -len(labels) * math.log(classes)]
    if log_mean(as_named) <= torch.tensor(rivals, dtype=torch.float64).logsumexp(0):
        return 0.0
    return round(float(grid[(as_named.softmax(0).cumsum(0) < 0.5).sum()]), 2)
