"""Opening the authors' `.pt` files without running any code in them."""

import pickle
from pathlib import Path
from typing import Any

import torch

from kvmeld_adapters.errors import InputError


def read_pickle(path: Path) -> dict[Any, Any]:
    with path.open("rb") as file:
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise InputError(
                f"{path.name} is damaged, or holds more than tensors and plain values, "
                "which is unsafe to load"
            ) from error
        except Exception as error:  # a damaged file can fail in any way
            raise InputError(f"{path.name} is not a PyTorch checkpoint: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path.name} holds a {type(content).__name__}, not a dictionary")
    return content
