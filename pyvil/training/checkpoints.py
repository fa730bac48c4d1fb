"""The state of one stage, in one safetensors file."""

import json
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from pyvil.errors import PyvilError
from pyvil.files import write_bytes
from pyvil.methods.base import Method

Tensors = dict[str, Tensor]

#: Checkpoints take at most about this share of the time.
_TIME_SHARE = 0.02


@dataclass
class State:
    """What the loop knows beyond the weights and the optimisers. A row of history is a step."""

    history: list[dict[str, Any]] = field(default_factory=list)
    best_score: float | None = None
    best: Tensors = field(default_factory=dict)
    average: Tensors = field(default_factory=dict)
    finished: bool = False


class Checkpoint:
    def __init__(self, path: Path | None, method: Method) -> None:
        self.path, self.method = path, method
        self._due = time.monotonic() + method.settings.checkpoint_seconds

    @property
    def is_due(self) -> bool:
        return self.path is not None and time.monotonic() >= self._due

    def save(self, state: State) -> None:
        if self.path is None:
            return
        started = time.monotonic()
        groups = {"live": self.method.learner.moving_tensors()}
        if not state.finished:
            groups |= {"best": state.best, "average": state.average}
            groups["helpers"] = self.method.helpers.state_dict()
            for index, (optimizer, weight) in enumerate(self._optimized_weights()):
                groups[f"adam{index}"] = optimizer.state.get(weight, {})
        tensors = {
            f"{group}/{name}": tensor.cpu().contiguous()
            for group, members in groups.items()
            for name, tensor in members.items()
        }
        facts = {name: getattr(state, name) for name in ("history", "best_score", "finished")}
        write_bytes(self.path, save(tensors, {"state": json.dumps(facts)}))
        now = time.monotonic()
        self._due = now + max(
            self.method.settings.checkpoint_seconds, (now - started) / _TIME_SHARE
        )

    def restore(self) -> State:
        """Put the method back as it was saved, if it was."""
        if self.path is None or not self.path.exists():
            return State()
        groups: dict[str, Tensors] = {}
        try:
            with safe_open(self.path, "pt", device=str(self.method.learner.device)) as file:
                state = State(**json.loads(file.metadata()["state"]))
                for key in file.keys():  # noqa: SIM118
                    group, _, name = key.partition("/")
                    groups.setdefault(group, {})[name] = file.get_tensor(key).clone()
        except SafetensorError as error:
            raise PyvilError(f"{self.path} is damaged. Delete it to redo that stage.") from error
        assign(self.method.learner.moving_tensors(), groups["live"])
        if not state.finished:
            state.best, state.average = groups.get("best", {}), groups.get("average", {})
            self.method.helpers.load_state_dict(groups.get("helpers", {}))
            for index, (optimizer, weight) in enumerate(self._optimized_weights()):
                for name, value in groups.get(f"adam{index}", {}).items():
                    # The fused optimiser assumes that its state is laid out like the weight.
                    like = value if name == "step" else torch.empty_like(weight).copy_(value)
                    optimizer.state[weight][name] = like
        return state

    def _optimized_weights(self) -> list[tuple[torch.optim.Optimizer, Tensor]]:
        return [
            (optimizer, weight)
            for optimizer in self.method.optimizers
            for group in optimizer.param_groups
            for weight in group["params"]
        ]


def assign(targets: Tensors, values: Tensors) -> None:
    for name, target in targets.items():
        target.copy_(values[name])


def snapshot(tensors: Tensors) -> Tensors:
    return {name: tensor.clone() for name, tensor in tensors.items()}
