"""What identifies a run, so that it resumes with the recipe that it began with."""

import hashlib
import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from kvmeld_adapters.errors import InputError, explain
from kvmeld_adapters.models import LanguageModel
from kvmeld_adapters.training.deck import Deck
from kvmeld_adapters.training.recipe import Recipe

Json = dict[str, Any]

_INPUTS = {"data", "sharer", "receiver"}  # identified by their contents, not by their names
_NOT_RECORDED = {"micro_batch_tokens", "exclude"}


def work_path(out: Path) -> Path:
    return Path(f"{out.resolve()}.work")


def begun_settings(out: Path) -> Json:
    """The recipe of the unfinished run for `out`, less its inputs. Empty if there is none."""
    try:
        recorded = dict(json.loads((work_path(out) / "run.json").read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError):  # the work folder refuses one that is unreadable
        return {}
    return {name: recorded[name] for name in recorded.keys() & Recipe.model_fields.keys() - _INPUTS}


def describe_run(
    recipe: Recipe,
    deck: Deck,
    sharers: list[LanguageModel],
    receivers: list[LanguageModel],
    dtype: str,
    out: Path,
) -> Json:
    """What the work folder's `run.json` must say.

    A field that recipes have gained since the run began is absent there, and means its default.
    So a setting that means what was recorded is left out, and not compared to the letter.
    """
    settings = _settings(recipe)
    if begun := begun_settings(out):
        try:
            earlier = _settings(Recipe(**begun, **recipe.model_dump(include=_INPUTS)))
        except ValidationError as error:
            raise InputError(f"{work_path(out)} holds another run: {explain(error)}") from error
        settings = {name: value for name, value in settings.items() if value != earlier[name]}
    data = hashlib.sha256()
    for row in deck.rows:
        data.update(repr(row).encode())
    return settings | {
        "data": data.hexdigest(),
        "sharer": [model.fingerprint for model in sharers],
        "receiver": [model.fingerprint for model in receivers],
        "dtype": dtype,
    }


def _settings(recipe: Recipe) -> Json:
    return recipe.model_dump(mode="json", exclude=_NOT_RECORDED | _INPUTS)
