"""Keeping pyvil's work out of the global state of torch and Pyro."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import pyro
import torch

from pyvil.errors import PyvilError
from pyvil.files import fingerprint


@contextmanager
def isolated() -> Iterator[None]:
    """A private param store and random state, with Pyro's checks off for speed."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with (
        torch.random.fork_rng(gpus, device_type="cuda"),
        torch.random.fork_rng([0], device_type="mps") if _has_mps() else nullcontext(),
        pyro.get_param_store().scope(),
        pyro.settings.context(
            module_local_params=False,
            validate_distributions_pyro=False,
            validate_distributions_torch=False,
            validate_poutine=False,
        ),
    ):
        yield


def reseed(*key: object) -> int:
    """Seed torch from JSON values. Each step is seeded afresh, so resuming needs no saved state."""
    seed = int(fingerprint(*key), 16)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    if _has_mps():
        torch.mps.manual_seed(seed)
    return seed


def _has_mps() -> bool:
    return torch.backends.mps.is_available()


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name.startswith("cuda") and not torch.cuda.is_available():
        raise PyvilError(f"the device is {name}, but torch finds no CUDA GPU. Use --device cpu.")
    try:
        return torch.zeros(1, device=name).device
    except (AssertionError, ImportError, RuntimeError) as error:
        reason = str(error).splitlines()[0][:80]
        raise PyvilError(f"cannot use the device '{name}' ({reason}). Use auto or cpu.") from error
