"""Reading the YAML files that people write."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from kvmeld_adapters.errors import InputError, describe, explain
from kvmeld_adapters.yaml_loader import FaithfulLoader

RECIPES = Path(__file__).parent / "recipes"

_Schema = TypeVar("_Schema", bound=BaseModel)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = yaml.load(file, FaithfulLoader)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise InputError(f"cannot read {path}: {describe(error)}") from error
    if content is None:
        return {}
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a mapping of names to values")
    return {str(name): value for name, value in content.items()}


def read_named_yaml(name: str, kind: str) -> dict[str, Any]:
    """A file, or else one of the bundled `recipes`, `wordings` or `audits`."""
    folder = RECIPES if kind == "recipes" else RECIPES / kind
    bundled = {path.stem: path for path in folder.glob("*.yaml")}
    if (path := Path(name).expanduser()).is_file():
        return read_yaml(path)
    if name not in bundled:
        raise InputError(f"{name} is not a file or one of the {kind}: {', '.join(sorted(bundled))}")
    return read_yaml(bundled[name])


def load_settings(
    schema: type[_Schema], name: str, kind: str, flags: dict[str, Any], assignments: Sequence[str]
) -> _Schema:
    """A named file, then the flags that were given, then assignments such as `a.b=1`."""
    settings = read_named_yaml(name, kind) | {k: v for k, v in flags.items() if v is not None}
    for assignment in assignments:
        path, equals, text = assignment.partition("=")
        *parents, last = path.strip().split(".")
        place = settings
        for parent in parents:
            inner = place.get(parent)
            place[parent] = place = dict(inner) if isinstance(inner, dict) else {}
        # A command line has no comments, so an unquoted # is part of the text.
        is_text = "#" in text and not text.lstrip().startswith(("'", '"', "[", "{"))
        try:
            place[last] = text.strip() if is_text else yaml.load(text, FaithfulLoader)
        except (ValueError, yaml.YAMLError) as error:
            raise InputError(
                f"the value in --set {assignment} is not YAML: {describe(error)}"
            ) from error
        if not equals:
            raise InputError(f"--set {assignment} must have the form name=value")
    try:
        return schema.model_validate(settings)
    except ValidationError as error:
        raise InputError(f"{name}: {explain(error)}") from error
