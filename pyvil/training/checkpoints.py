"""The state of one stage, in one safetensors file."""

import json
import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from pyvil.errors import warn
from pyvil.files import FINGERPRINT, LOCK, write_bytes
from pyvil.methods.base import Method
from pyvil.methods.learner import tensor_digest

Tensors = dict[str, Tensor]

CHECKPOINT = "checkpoint.safetensors"
#: All that a chain leaves in its folder of checkpoints.
STAGE_FILES = (f"{FINGERPRINT}/{CHECKPOINT}", f"{FINGERPRINT}/{LOCK}")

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
        groups = {"live": self.method.learner.moving_tensors(), "best": state.best}
        groups |= {"average": state.average, "helpers": self.method.helpers.state_dict()}
        numbers: dict[str, Any] = {}  # Not every optimiser keeps its state in tensors.
        for key, optimizer, weight in [] if state.finished else self._optimized_weights():
            own = optimizer.state.get(weight, {})
            groups[key] = {name: value for name, value in own.items() if torch.is_tensor(value)}
            numbers[key] = {name: own[name] for name in own.keys() - groups[key]}
        tensors = {
            f"{group}/{name}": tensor.cpu().contiguous()
            for group, members in groups.items()
            for name, tensor in members.items()
        }
        facts = {name: getattr(state, name) for name in ("history", "best_score", "finished")}
        notes = {"state": json.dumps(facts), "numbers": json.dumps(numbers)}
        write_bytes(self.path, save(tensors, notes | {"digest": tensor_digest(tensors)}))
        now = time.monotonic()
        self._due = now + max(
            self.method.settings.checkpoint_seconds, (now - started) / _TIME_SHARE
        )

    def restore(self) -> State:
        """Put the method back as it was saved, if it was."""
        if self.path is None or not self.path.exists():
            return State()
        try:
            with safe_open(self.path, "pt", device=str(self.method.learner.device)) as file:
                notes, tensors = file.metadata(), {k: file.get_tensor(k) for k in file.keys()}  # noqa: SIM118
            state, digest = State(**json.loads(notes["state"])), tensor_digest(tensors)
            if notes.get("digest", digest) != digest:
                raise ValueError("it fails its checksum")
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            warn(f"{self.path} is damaged ({error}), so that stage starts again")
            return State()
        groups: dict[str, Tensors] = defaultdict(dict)
        for key, tensor in tensors.items():
            group, _, name = key.partition("/")
            groups[group][name] = tensor.clone()
        assign(self.method.learner.moving_tensors(), groups["live"])
        self.method.helpers.load_state_dict(groups["helpers"], strict=not state.finished)
        state.best, state.average = groups["best"], groups["average"]
        numbers = json.loads(notes.get("numbers", "{}"))
        for key, optimizer, weight in self._optimized_weights():
            optimizer.state[weight] |= numbers.get(key, {}) | {
                # The fused optimiser assumes that its state is laid out like the weight.
                name: torch.empty_like(weight).copy_(x) if x.shape == weight.shape else x
                for name, x in groups[key].items()
            }
        return state

    def _optimized_weights(self) -> list[tuple[str, torch.optim.Optimizer, Tensor]]:
        pairs = [
            (o, w) for o in self.method.optimizers for g in o.param_groups for w in g["params"]
        ]
        return [(f"adam{index}", *pair) for index, pair in enumerate(pairs)]


def assign(targets: Tensors, values: Tensors) -> None:
    for name, target in targets.items():
        target.copy_(values[name])


def snapshot(tensors: Tensors) -> Tensors:
    return {name: tensor.clone() for name, tensor in tensors.items()}
