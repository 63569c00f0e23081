"""A run's work folder: what lets a killed run go on to the same result."""

import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import torch
from accelerate import PartialState
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from kvmeld_adapters.errors import InputError
from kvmeld_adapters.files import claim_folder, replacing
from kvmeld_adapters.training.curves import Point
from kvmeld_adapters.training.steps import Losses

WORK_FORMAT_VERSION = 1


@dataclass
class State:
    update: int = 0  # how many are done, over all stages
    points: list[Point] = field(default_factory=list)
    selected: dict[str, int] = field(default_factory=dict)  # the update that each stage keeps
    reference: Losses | None = None  # reconstruction, when this stage began
    best_loss: float | None = None
    best: dict[str, Tensor] = field(default_factory=dict)


class WorkFolder:
    """Every process reads it, and the main one writes."""

    def __init__(self, path: Path, run: dict[str, object], processes: PartialState) -> None:
        """Start a run in `path`, or take up the one there if `run` describes it."""
        self._path, self._checkpoint = path, path / "checkpoint.safetensors"
        self._writes = processes.is_main_process
        self.logs = path / "tensorboard" if self._writes else None
        self._processes = processes
        if self._writes:
            self._lock = claim_folder(path, {"format_version": WORK_FORMAT_VERSION, **run})
        processes.wait_for_everyone()

    def close(self) -> None:
        """Let go of the folder. One that holds no training yet need not bind the next run."""
        if self._writes:
            self._lock.close()
            if self._path.exists() and not self._checkpoint.exists():
                self.remove()

    def remove(self) -> None:
        shutil.rmtree(self._path)

    def save(
        self, state: State, module: nn.Module, optimizer: torch.optim.Optimizer | None
    ) -> None:
        if not self._writes:
            return
        tensors = {f"weights/{name}": t for name, t in module.state_dict().items()}
        tensors |= {f"best/{name}": t for name, t in state.best.items()}
        for name, parameter in module.named_parameters():
            moments = optimizer.state.get(parameter, {}) if optimizer else {}
            tensors |= {f"optimizer/{name}/{key}": t for key, t in moments.items()}
        progress = json.dumps(vars(state) | {"best": {}})
        with replacing(self._checkpoint) as partial:
            save_file({k: t.contiguous() for k, t in tensors.items()}, partial, {"state": progress})

    def restore(self, module: nn.Module) -> State | None:
        found = self._checkpoint.exists()
        self._processes.wait_for_everyone()  # the main process is about to write one
        if not found:
            return None
        try:
            with safe_open(self._checkpoint, "pt") as file:
                state = State(**json.loads(file.metadata()["state"]))
        except SafetensorError as error:
            raise InputError(f"{self._checkpoint} is damaged: remove it to start over") from error
        module.load_state_dict(self._tensors("weights/"))
        state.best, state.points = self._tensors("best/"), [Point(*p) for p in state.points]
        state.reference = state.reference and Losses(*state.reference)
        self._moments = self._tensors("optimizer/")
        self._processes.wait_for_everyone()
        return state

    def restore_optimizer(self, module: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        parameters = dict(module.named_parameters())
        while self._moments:
            key, tensor = self._moments.popitem()
            name, moment = key.split("/")
            optimizer.state[parameters[name]][moment] = tensor.to(parameters[name].device)

    def _tensors(self, prefix: str) -> dict[str, Tensor]:
        tensors = load_file(self._checkpoint).items()
        return {k.removeprefix(prefix): t.clone() for k, t in tensors if k.startswith(prefix)}
