"""The whole life of a run on a simulated second device, where a misplaced tensor is an error."""

from contextlib import nullcontext

import pytest
import torch
from helpers import TINY, feature_data, needs_cuda, tiny_committee
from simulated import DEVICE, MisplacedTensor, Remote, simulated_device

import pyvil
from pyvil.methods.base import METHODS
from pyvil.training import loop
from pyvil.training.options import resolve

STEPS = {"steps": 2, "batch_size": 8, "feature_dim": 4, "validations": 1, "draws": 2}
ON_DEVICE = STEPS | {"device": str(DEVICE), "temperature": "validation", "head": "relu"}
BUILT_IN = [name for name, method in METHODS.items() if not method.code]
pytestmark = pytest.mark.filterwarnings("ignore::pyvil.PyvilWarning", "ignore:.*non-meta")


def obeyed(name, settings):
    """Less those that the method has no use for, which would be refused."""
    if name == "discriminant":
        settings = {key: settings[key] for key in settings.keys() - {"head", "feature_dim"}}
    ignored = resolve(settings | {"method": name}, feature_data(12)).ignored
    return {key: value for key, value in settings.items() if key not in ignored}


def is_on_device(run):
    modules = [run.model, run.guide, *run.domain_guides.values()]
    tensors = [x for m in modules for x in [*m.parameters(), *m.buffers()]]
    return all(isinstance(x, Remote) or x.is_cuda for x in tensors)


@pytest.mark.parametrize("device", [str(DEVICE), pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize(
    "options",
    [
        {"augment": "standard"},
        {"finetune": "none", "views": 1, "head": "linear"},
        {"finetune": "adapters", "head": "linear", "backbone": "committee"},
    ],
    ids=str,
)
def test_a_run_is_trained_refined_calibrated_adapted_and_used(tree, tmp_path, options, device):
    data, is_real = pyvil.load_data(tree), device == "cuda"
    settings = TINY | ON_DEVICE | options | {"device": device, "precision": "fp32"}
    if settings["head"] == "linear":
        del settings["feature_dim"]
    if settings["backbone"] == "committee":
        settings["backbone"] = tiny_committee(tmp_path / "networks")
    tmp_path = tmp_path / "run"
    with nullcontext() if is_real else simulated_device():
        run = pyvil.train(data, "vil", "sketch", **settings)
        run = pyvil.refine(run, data, "ptg", steps=1, device=device)
        run = pyvil.calibrate(run, data["sketch"].sample(20), out=tmp_path)
        loaded = pyvil.load(tmp_path, device=device)
        assert is_on_device(run) and is_on_device(loaded)
        adapted = pyvil.adapt(loaded, tree / "sketch")
        assert is_on_device(adapted) and len(adapted.predict(tree / "art")) == 30
        prediction = loaded.predict(tree / "sketch")
        assert len(loaded.posterior().summary()) == len({*run.guide.sites} - {"site_effect.offset"})
    on_host = pyvil.load(tmp_path, device="cpu").predict(tree / "sketch")
    tolerance = 1e-2 if is_real else 1e-5  # CUDA's convolutions round to 10 bits.
    torch.testing.assert_close(prediction.probs, on_host.probs, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", BUILT_IN)
def test_no_method_misplaces_a_tensor_or_waits_for_the_device_in_a_step(name, monkeypatch):
    step, waits = METHODS[name].step, []

    def watched(self, batch, progress):
        device.waits.clear()
        terms = step(self, batch, progress)
        waits.append(list(device.waits))
        return terms

    monkeypatch.setattr(METHODS[name], "step", watched)
    settings = obeyed(name, ON_DEVICE | {"refine_steps": 1})
    with simulated_device() as device:
        assert is_on_device(pyvil.train(feature_data(12), name, "d", **settings))
    assert (waits or name == "discriminant") and not any(waits)


@needs_cuda
@pytest.mark.parametrize("name", BUILT_IN)
def test_each_method_trains_on_cuda_and_predicts_alike_on_the_cpu(name, tree, tmp_path):
    own = {"finetune": "none"} if name == "discriminant" else obeyed(name, {"refine_steps": 2})
    settings = obeyed(name, ON_DEVICE) | {"backbone": "small-cnn", "image_size": 16} | own
    settings |= {"device": "cuda", "precision": "fp32"}
    run = pyvil.train(tree, name, "sketch", out=tmp_path, **settings)
    assert all(weight.is_cuda for weight in [*run.model.parameters(), *run.guide.parameters()])
    on_host = pyvil.load(tmp_path, device="cpu").predict(pyvil.load_data(tree)["sketch"])
    torch.testing.assert_close(on_host.probs, run.predictions["sketch"].probs, atol=1e-2, rtol=0)


def test_one_misplaced_tensor_is_found(monkeypatch):
    def forgetful(array, device):  # The labels and the domains stay on the host.
        return torch.from_numpy(array)

    monkeypatch.setattr(loop, "to_device", forgetful)
    with simulated_device(), pytest.raises(MisplacedTensor, match="on the host"):
        pyvil.train(feature_data(12), "erm", **ON_DEVICE)


def test_the_simulation_has_the_rules_of_a_gpu():
    with simulated_device() as device:
        here, there = torch.ones(3), torch.tensor([1.0, 2.0, 3.0], device=DEVICE)
        assert (there[[0, 2]] * torch.tensor(2.0)).tolist() == [2, 6]
        assert there.sum().item() == 6
        assert len(device.waits) == 2
        for mistake in [
            lambda: here + there,
            lambda: here[there.long() - 1],
            lambda: torch.randn(2, device=DEVICE, generator=torch.Generator()),
        ]:
            with pytest.raises(MisplacedTensor):
                mistake()
        with pytest.raises((TypeError, RuntimeError)):
            there.numpy()
