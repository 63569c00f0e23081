"""A training run, as data."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, ValidationError, model_validator

from kvmeld_adapters.config import Strict
from kvmeld_adapters.errors import InputError, explain
from kvmeld_adapters.files import read_yaml

RECIPES = Path(__file__).parents[1] / "recipes"


class WarmStart(Strict):
    examples: PositiveInt = 600  # of the first stage's
    ridge: PositiveFloat = 0.01  # times the number of tokens
    gate_logit: float = 0.5


class Stage(Strict):
    objective: Literal["reconstruction", "answer_alignment"]
    examples: PositiveInt
    updates: PositiveInt
    batch_size: PositiveInt = 16
    learning_rate: PositiveFloat = 3e-4
    gate_learning_rate: PositiveFloat = 1e-2
    target: Literal["reference", "draft"] = "reference"  # what answer alignment teaches
    scramble: float = Field(0, ge=0, le=1)  # the share of words that reconstruction randomises
    numbers: float = Field(0, ge=0, le=1)  # the share of those that become numbers
    max_tokens: PositiveInt | None = None  # for messages, instead of `max_draft_tokens`
    in_context: bool = False  # reconstruction under the row's prompt, not an instruction
    replay_every: int | None = Field(None, ge=2)  # every nth update is from the first stage


class Recipe(Strict):
    sharer: str
    receiver: str
    data: list[Path] = Field(min_length=1)
    seed: int = 0
    start_from: str | None = None  # a bridge to train further, instead of the warm start
    layers: PositiveInt = 4
    max_prompt_tokens: PositiveInt = 1024
    max_draft_tokens: PositiveInt = 64
    evidence_prompt: str | None = None
    answer_ratio: float | None = Field(None, gt=0, le=100)
    warm_start: WarmStart = WarmStart()
    stages: list[Stage] = Field(min_length=1)

    @model_validator(mode="after")
    def _starts_with_reconstruction(self) -> Self:
        if self.stages[0].objective != "reconstruction":
            raise ValueError("the first stage must be reconstruction: the warm start uses its rows")
        return self


def load_recipe(name: str, overrides: dict[str, Any]) -> Recipe:
    bundled = {path.stem: path for path in RECIPES.glob("*.yaml")}
    if name not in bundled and not Path(name).is_file():
        raise InputError(f"{name} is neither a file nor a recipe ({', '.join(sorted(bundled))})")
    try:
        return Recipe.model_validate(read_yaml(bundled.get(name, Path(name))) | overrides)
    except ValidationError as error:
        raise InputError(f"recipe {name}: {explain(error)}") from error
