"""A training run, as data."""

from collections.abc import Collection, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from kvmeld_adapters.config import Alignment, FuserShape, Names, Strict, WideSizes
from kvmeld_adapters.data.row import Kind
from kvmeld_adapters.data.wording import Evidence, Wordings
from kvmeld_adapters.training.bridge.phrasings import NamedPhrasings
from kvmeld_adapters.yaml_files import load_settings

Share = Annotated[float, Field(ge=0, le=1)]


class WarmStart(Strict):
    examples: PositiveInt = 600  # of the first stage's
    ridge: PositiveFloat = 0.01  # times the number of tokens
    gate_logit: float = 0.5
    paced_gain: PositiveFloat = 4.0  # a paced layer's values, over the receiver's own


class WidePlan(WideSizes):
    sharer_layers: PositiveInt = 4  # besides the first, which identifies the tokens
    receiver_share: float = Field(0.625, gt=0, le=1)  # of its layers, from the top, that read


class BridgePlan(Strict):
    wide: WidePlan | None = None  # None: the paper's form, which the next three describe
    layers: PositiveInt = 4  # that attend to the whole message
    layer_map: dict[NonNegativeInt, NonNegativeInt] | None = None  # instead of choosing them
    paced: NonNegativeInt = 0  # more layers, where the two models share a vocabulary
    warm_start: WarmStart | None = WarmStart()  # None: Xavier maps and shut gates
    source: Literal["draft", "prompt"] = "draft"
    max_draft_tokens: PositiveInt = 64
    evidence_prompt: str | None = None
    answer_ratio: float | None = Field(None, gt=0, le=100)
    instruction: str = "Repeat the hidden message word for word."
    instruction_system: str | None = None


class FuserPlan(FuserShape):
    layer_map: Literal["terminal", "depth_normalised"] = "terminal"
    alignment: Alignment | Literal["auto"] = "auto"  # auto: `longest` if the vocabularies differ
    projector: bool = False  # C2C-C
    latent_width: PositiveInt | None = None  # of a space that all the models share
    gate_logit: float = 0.0
    temperatures: tuple[PositiveFloat, PositiveFloat] = (1.0, 0.001)  # the gates' first and last
    zero_start: bool = False  # begin by adding nothing


class Selection(Strict):
    """A snapshot is eligible if it keeps the reconstruction that the stage began with."""

    tolerance: NonNegativeFloat = 0.1  # as a share of that loss, and of its lead on no message
    slack: NonNegativeFloat = 0.0  # nats, on top


class OverfitCheck(Strict):
    examples: int = Field(32, ge=2)
    updates: PositiveInt = 300
    gain: Share = 0.05  # how far Matched must fall below Deranged and the receiver alone


class Stage(Strict):
    objective: Literal["reconstruction", "answer", "task", "collaboration", "pacing"]
    rows: NonNegativeInt = 0  # pacing has none: it takes the examples of the stages in `replay`
    held_out: NonNegativeInt = 48  # further rows, and at most a tenth of the data
    kinds: dict[Kind, PositiveFloat] | None = Field(None, min_length=1)  # their shares of the rows
    evidence: Evidence = "split"
    max_prompt_tokens: PositiveInt | None = None  # instead of the recipe's

    updates: NonNegativeInt
    epochs: PositiveFloat | None = None  # caps `updates`, for small data
    batch_size: PositiveInt = 16
    learning_rate: PositiveFloat = 3e-4
    gate_learning_rate: PositiveFloat = 1e-2
    weight_decay: NonNegativeFloat = 0.0
    warmup: Share = 0.05  # the rate rises over the first of the updates
    decay: Share = 0.5  # and falls over the last
    replay_every: int | None = Field(None, ge=2)
    replay: Names | None = None  # the stages replayed in turn; None: the first
    guard: NonNegativeFloat = 0.1  # the weight of a task's guard
    guard_margin: NonNegativeFloat = 0.1  # nats a token
    evaluate_every: PositiveInt | None = None  # updates, not counting replays
    select: Selection | None = None

    target: Literal["reference", "draft"] = "reference"
    min_tokens: NonNegativeInt = 0  # of a reference answer
    max_tokens: PositiveInt = 64  # of a reference answer
    max_draft_tokens: PositiveInt | None = None  # instead of the bridge's
    whole: bool = False  # pass over what is too long, instead of cutting it
    key: bool = False  # a transmission key ends each reconstructed message
    scramble: Share = 0  # of its words
    numbers: Share = 0  # of those
    in_context: Share = 0  # of rows, reconstructed under their own prompt
    unpaced: Share = 0  # of rows, taught with the paced layers shut

    def replayed(self, present: Collection[str]) -> list[str]:
        """Of the stages that have examples, those that this one replays."""
        return [name for name in self.replay or () if name in present] or list(present)[:1]


class Recipe(Strict):
    method: Literal["draft_kv", "c2c"] = "draft_kv"
    sharer: Names = Field(min_length=1)
    receiver: Names = Field(min_length=1)
    data: Names = Field(min_length=1)
    exclude: Names = []  # data whose questions are never trained on
    licences: dict[str, str] = {}  # for the card, by part of a dataset's name
    max_rows: PositiveInt | None = None  # read from each dataset
    wording: Wordings = Field("varied", validate_default=True)  # type: ignore[assignment]
    phrasings: NamedPhrasings = Field("varied", validate_default=True)  # type: ignore[assignment]
    seed: int = Field(0, ge=0, lt=2**32)
    start_from: str | None = None
    max_prompt_tokens: PositiveInt = 1024
    micro_batch_tokens: PositiveInt = 2048
    bridge: BridgePlan = BridgePlan()
    fuser: FuserPlan = FuserPlan()
    overfit_check: OverfitCheck | None = None
    stages: dict[str, Stage] = Field(min_length=1)

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        objectives = [stage.objective for stage in self.stages.values()]
        if self.method == "draft_kv" and objectives[0] != "reconstruction":
            raise ValueError("the first stage must be reconstruction: to drop it, set updates to 0")
        if self.method == "c2c" and set(objectives) - {"answer", "task"}:
            raise ValueError("a fuser's objectives are answer and task")
        if "collaboration" in objectives and self.bridge.source == "prompt":
            raise ValueError("the collaboration objective needs drafts, not bridge.source: prompt")
        plan = self.bridge
        if plan.wide and (plan.layer_map or plan.paced or not plan.warm_start):
            raise ValueError(
                "a wide bridge needs its warm start, and has no layer_map or paced layers: "
                "set bridge.wide to null for the paper's form"
            )
        latent = self.method == "c2c" and self.fuser.latent_width
        if len(self.sharer) + len(self.receiver) > 2 and not latent:
            raise ValueError("several sharers or receivers need a c2c recipe's fuser.latent_width")
        for name, stage in self.stages.items():
            if unknown := set(stage.replay or ()) - set(self.stages):
                raise ValueError(f"{name} replays {min(unknown)}, which is not a stage")
            if (stage.objective == "pacing") == bool(stage.rows):
                raise ValueError(f"{name}: every objective but pacing needs rows")
            if self.method == "c2c" and stage.target == "draft":
                raise ValueError("a fuser's sharer writes no draft to teach")
        return self


def load_recipe(name: str, flags: dict[str, Any], assignments: Sequence[str] = ()) -> Recipe:
    return load_settings(Recipe, name, "recipes", flags, assignments)
