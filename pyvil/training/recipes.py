"""Named sets of settings. A recipe gives a run its defaults, and a preset goes on top of one."""

import re
from pathlib import Path
from typing import Any

from pyvil.analysis.target import TARGETS, Target
from pyvil.errors import unknown
from pyvil.models.backbones.tuning import Tuning
from pyvil.settings import HEAD_SIZES

# Invariance pays when it can reshape the backbone; over frozen features it mostly discards signal.
_TRAINABLE: dict[str, Any] = {
    "standardize": False,
    "dropout": 0.0,
    "select": "accuracy",
    "psi_share": None,
    "phi_share": None,
    "lambda_psi": 1.0,
    "lambda_phi": 0.01,
    "kl_features": 0.03,
    "kl_classifier": 0.03,
    "init_scale": 0.01,
    "scale_lr_factor": 1.0,
}

_FINETUNING: dict[str, Any] = _TRAINABLE | {
    "steps": 1000,
    "batch_size": 48,
    "lr": 1e-4,
    "head_lr_factor": 10.0,
    "augment": "standard",
}

_FROM_SCRATCH: dict[str, Any] = _TRAINABLE | {
    "finetune": "all",
    "image_size": 32,
    "feature_dim": 128,
    "steps": 600,
    "batch_size": 100,
    "lr": 3e-3,
}

# A ReLU layer learns to switch itself off for the views that it has seen, and not to ignore them.
# The head starts at the model of sites' discriminant, so a short, gentle run is enough. The penalty
# on shifts does the prior's work, and the site's offset carries most of the doubt: hence the KL.
_LINEAR: dict[str, Any] = {
    "head": "linear",
    "dropout": 0.0,
    "lr": 5e-4,
    "psi_share": 0.1,
    "kl_features": 0.03,
    "kl_classifier": 1.0,
    "prior_pi": 1.0,  # The mixture has a second optimum, in which scales that start wide stay.
    "feature_draws": 4,
    "classifier_draws": 1,
    "select": "last",
    "views": 1,
    "steps": 100,
}

# A step costs a pass through the adapters' stages, and the head is fitted in closed form.
ADAPTER_PACE: dict[str, Any] = {"batch_size": 24}
_ADAPTERS: dict[str, Any] = (
    _LINEAR | ADAPTER_PACE | {"steps": 60, "validations": 1, "scale_lr_factor": 200.0}
)

# Two networks that err differently. At this size they cost what one does at 224 px.
COMMITTEE: dict[str, Any] = {
    "backbone": "facebook/dinov2-small,timm/convnext_tiny.fb_in22k",
    "image_size": 168,
}

#: Feature vectors this long are taken for embeddings, which a linear head suits.
_WIDE = 64

# Class names can only centre a classifier that reads the backbone's features directly.
_CLASS_NAMES: dict[str, Any] = {
    "feature_dim": 0,
    "bayesian_features": False,
    "views": 0,
    "scale_lr_factor": 1.0,  # Left to widen to the prior's scale, it is underconfident.
}

RECIPES: dict[str, dict[str, Any]] = {
    "linear": _LINEAR,
    "adapters": _ADAPTERS,
    "hidden-layer": {},
    "class-names": _CLASS_NAMES,
    "fine-tune": _FINETUNING,
    "fine-tune-names": _FINETUNING | _CLASS_NAMES,
    "from-scratch": _FROM_SCRATCH,
}

_PAPERS = {
    "backbone": "torchvision:resnet18",
    "finetune": "all",
    "head_lr_factor": 1.0,
    "balance_classes": False,
    "select": "accuracy",
    "temperature": "none",
}

PRESETS: dict[str, dict[str, Any]] = {
    "best": {"backbone": f"{COMMITTEE['backbone']},google/siglip-base-patch16-224"},
    "fast": {"backbone": "facebook/dinov2-small", "image_size": 112, "views": 0},
    "vil-paper": _PAPERS
    | {
        "method": "vil",
        "freeze_batchnorm": False,
        "feature_dim": 512,
        "steps": 10_000,
        "validations": 50,
        "batch_size": 352,
        "batches": "episodes",
        "lr": 1e-4,
        "weight_decay": 5e-4,
        "schedule": "step",
        "classifier_kl": "bernoulli",
        "lambda_psi": 100.0,
        "lambda_phi": 1.0,
        # The authors' 1e-6 and 1e-4, at PACS's N of about 7,000.
        "kl_features": 0.007,
        "kl_classifier": 0.7,
        "feature_draws": 10,
        "classifier_draws": 10,
        "init_scale": None,
    },
    "ptg-paper": _PAPERS
    | {
        "method": "erm+ptg",
        "feature_dim": 0,
        "classifier_hidden": 1024,
        "dropout": 0.1,
        "steps": 5000,
        "validations": 17,
        "batch_size": 96,
        "lr": 5e-5,
        "schedule": "constant",
        "bayesian_steps": 500,
    },
}


def recipe_for(
    values: dict[str, Any], width: int | None = None, classes: int | None = None
) -> dict[str, Any]:
    """The defaults of the recipe that ``values`` name, or that suits what they ask to train.

    :param width: of the data's feature vectors, if it holds those.
    """
    name = values.get("recipe") or _suitable(values, width)
    if name not in RECIPES:
        raise unknown("recipe", name, RECIPES)
    defaults = RECIPES[name] | {"recipe": name}
    chosen: dict[str, Any] = {"finetune": "none", "augment": "none"} | defaults | values
    is_cached = Tuning(chosen["finetune"], augments=chosen["augment"] != "none").takes_views
    is_usual = is_cached and "backbone" not in values and not means_one_backbone(values)
    if is_usual or values.get("backbone") == COMMITTEE["backbone"]:
        defaults |= COMMITTEE
    # Over a frozen backbone the other methods are baselines, in the form that their papers give.
    uses_sites = is_cached and (
        name == "adapters" or _first_method(values) in ("vil", "discriminant")
    )
    defaults["site_model"] = uses_sites and name in ("linear", "adapters", "hidden-layer")
    if _first_method(values) == "discriminant":
        defaults["precision"] = "fp32"  # A site's features are then the same on any processor.
    target = TARGETS.get(str(values.get("target")).partition(":")[0], Target)
    if width or not uses_sites or values.get("bags") or not target.has_views:
        defaults["views"] = 0
    if chosen.get("head") == "linear" and classes:
        defaults["feature_dim"] = classes
    return defaults


def means_one_backbone(values: dict[str, Any]) -> bool:
    """Whether they ask for what suits one network, so that the default is no committee."""
    scopes = {value for name, value in values.items() if name.endswith("refine_scope")}
    is_deep = str(values.get("depths", 1)) != "1"
    return is_deep or bool(values.get("backbone_options") or scopes & {"last", "all"})


def _suitable(values: dict[str, Any], width: int | None) -> str:
    if _first_method(values) == "discriminant":
        return "linear"
    if values.get("finetune") == "adapters" and _leaves_the_head_open(values):
        return "adapters"
    if values.get("backbone") == "small-cnn":
        return "from-scratch"
    if values.get("finetune", "none") != "none":
        return "fine-tune-names" if _wants_class_names(values) else "fine-tune"
    if _wants_class_names(values):
        return "class-names"
    is_suited = _first_method(values) == "vil" and (width or _WIDE) >= _WIDE
    head = values.get("head", "linear" if is_suited else "relu")
    return "linear" if head == "linear" else "hidden-layer"


def _leaves_the_head_open(values: dict[str, Any]) -> bool:
    """Whether nothing is asked for that the model of sites' own head would rule out."""
    usual = {"head": "linear", "augment": "none", "class_prior": "auto", "descriptions": None}
    is_sized = values.keys() & set(HEAD_SIZES)
    return not is_sized and all(values.get(name, value) == value for name, value in usual.items())


def _first_method(values: dict[str, Any]) -> str:
    return str(values.get("method", "vil")).lower().partition("+")[0].strip()


def _wants_class_names(values: dict[str, Any]) -> bool:
    """Judged by the backbone's name, since settings are resolved before anything is fetched."""
    if str(values.get("feature_dim", 0)) != "0" or values.get("head") == "linear":
        return False
    if values.get("class_prior") == "names" or values.get("descriptions"):
        return True
    # The other methods act on the feature layer, and would do nothing without one.
    if not set(str(values.get("method", "vil")).lower().split("+")) <= {"erm", "vil", "laplace"}:
        return False
    name = str(values.get("backbone"))
    if (config := Path(name, "config.json")).is_file():
        return b'"text_config"' in config.read_bytes()
    if re.search(r",|:\d+$", name):  # A committee has no one text tower.
        return False
    return bool(re.match(r"(?!(hf.hub:)?timm/).+/.*(clip|siglip)", name.lower()))
