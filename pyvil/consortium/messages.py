"""What a centre and a site send each other, and the network that each builds from it."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from safetensors import torch as safetensors
from torch import Tensor

from pyvil.methods.learner import Learner, Task
from pyvil.methods.ptg import PTG
from pyvil.training.chains import build_method
from pyvil.training.config import Config

Tensors = dict[str, Tensor]


def pack(facts: Mapping[str, Any], **groups: Mapping[str, Tensor]) -> bytes:
    """JSON and named groups of tensors, as safetensors, so that nothing is ever unpickled."""
    tensors = {
        f"{group}/{name}": tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        for group, members in groups.items()
        for name, tensor in members.items()
    }
    text = torch.frombuffer(bytearray(json.dumps(facts).encode()), dtype=torch.uint8)
    return safetensors.save(tensors | {"facts": text})


def unpack(content: bytes) -> tuple[dict[str, Any], dict[str, Tensors]]:
    tensors, groups = safetensors.load(content), dict[str, Tensors]()
    facts = json.loads(tensors.pop("facts").numpy().tobytes())
    for key, tensor in tensors.items():
        group, _, name = key.partition("/")
        groups.setdefault(group, {})[name] = tensor
    return facts, groups


def ptg_over(learner: Learner, config: Config, task: Task) -> PTG:
    """The last stage of the chain, with the learner made ready for it."""
    for stage in config.stages[1:]:
        method = build_method(stage, config, learner, task)
        method.prepare()
    assert isinstance(method, PTG)
    return method


def shared_tensors(method: PTG) -> Tensors:
    """The live point weights and buffers, and the invariant guide."""
    tensors = method.learner.moving_tensors()
    return {name: x for name, x in tensors.items() if name.startswith(("model.", "guide0."))}


def weights_of(optimizer: torch.optim.Optimizer) -> Tensors:
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    return {str(index): weight for index, weight in enumerate(weights)}


def state_of(optimizer: torch.optim.Optimizer) -> Tensors:
    """Its weights, and all that it remembers of each."""
    weights = weights_of(optimizer)
    return weights | {
        f"{index}.{name}": value
        for index, weight in weights.items()
        for name, value in optimizer.state.get(weight, {}).items()
    }


@torch.no_grad()
def restore(optimizer: torch.optim.Optimizer, state: Tensors) -> None:
    weights = weights_of(optimizer)
    for key, value in state.items():
        index, _, name = key.partition(".")
        if name:
            optimizer.state[weights[index]][name] = value.to(weights[index].device, copy=True)
        else:
            weights[index].copy_(value)
