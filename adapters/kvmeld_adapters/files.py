"""Reading the YAML files that people write."""

from pathlib import Path
from typing import Any

import yaml

from kvmeld_adapters.errors import InputError


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = yaml.safe_load(file) or {}
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a mapping of names to values")
    return {str(name): value for name, value in content.items()}
