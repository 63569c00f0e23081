"""A run's work folder: what lets a killed run go on to the same result."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from kvmeld_adapters.errors import InputError

WORK_FORMAT_VERSION = 1


def save_atomically(tensors: dict[str, Tensor], path: Path) -> None:
    save_file(tensors, partial := path.with_suffix(".partial"))
    partial.replace(path)


class WorkFolder:
    def __init__(self, path: Path, run: dict[str, object]) -> None:
        """Start a run in `path`, or take up the one there if `run` describes it."""
        self.path, self._checkpoint = path, path / "checkpoint.safetensors"
        run = {"format_version": WORK_FORMAT_VERSION, **run}
        manifest = path / "run.json"
        if not manifest.exists():
            if path.exists() and any(path.iterdir()):
                raise InputError(f"{path} is in the way: training keeps its work there")
            path.mkdir(parents=True, exist_ok=True)
            manifest.write_text(json.dumps(run, indent=2), encoding="utf-8")
        earlier = json.loads(manifest.read_text(encoding="utf-8"))
        if changed := [name for name in run if run[name] != earlier.get(name)]:
            raise InputError(
                f"{path} holds an unfinished run with other settings ({', '.join(changed)}): "
                "repeat its command to finish it, or remove that folder"
            )

    def save(self, update: int, module: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        tensors = {"update": torch.tensor(update)}
        for name, parameter in module.named_parameters():
            tensors[name] = parameter.detach()
            tensors |= {f"{name}/{key}": value for key, value in optimizer.state[parameter].items()}
        save_atomically(tensors, self._checkpoint)

    def restore(self, module: nn.Module, optimizer: torch.optim.Optimizer) -> int:
        """Load the checkpoint, if there is one, and return how many updates are done."""
        if not self._checkpoint.exists():
            return 0
        tensors = load_file(self._checkpoint)
        for name, parameter in module.named_parameters():
            parameter.data.copy_(tensors[name])
            optimizer.state[parameter] = {
                key: tensors[f"{name}/{key}"].to(
                    "cpu" if key == "step" else parameter.device, copy=True
                )
                for key in ("step", "exp_avg", "exp_avg_sq")
            }
        return int(tensors["update"])
