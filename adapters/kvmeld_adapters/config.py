"""What `adapter_config.json` holds."""

from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from kvmeld_adapters.references import split_revision

Alignment = Literal["none", "first", "longest"]
Names = Annotated[
    list[str], BeforeValidator(lambda v: [v] if isinstance(v, str | int | float) else v)
]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class ModelSpec(Strict):
    """A model that an adapter was made for. The authors' files do not record every field."""

    name: str | None = None
    revision: str | None = None
    layers: PositiveInt | None = None
    kv_heads: PositiveInt | None = None
    kv_width: PositiveInt  # KV heads times head size

    @property
    def reference(self) -> str | None:
        return f"{self.name}@{self.revision}" if self.name and self.revision else self.name

    def renamed(self, reference: str) -> Self:
        name, revision = split_revision(reference)
        return self.model_copy(update={"name": name, "revision": revision})


class _AdapterConfig(Strict):
    format_version: Literal[1] = 1
    sharer: ModelSpec
    receiver: ModelSpec
    layer_map: dict[NonNegativeInt, NonNegativeInt] = Field(min_length=1)  # receiver -> sharer
    temperature: float | None = Field(None, ge=0, le=2)  # the answer's default

    @model_validator(mode="after")
    def _receiver_has_heads(self) -> Self:
        if not self.receiver.kv_heads or self.receiver.kv_width % self.receiver.kv_heads:
            raise ValueError("the receiver's kv_heads must be given, and divide its kv_width")
        return self

    @property
    def receiver_heads(self) -> int:
        assert self.receiver.kv_heads
        return self.receiver.kv_heads

    @property
    def receiver_layers(self) -> list[int]:
        return sorted(self.layer_map)

    @property
    def sharer_layers(self) -> list[int]:
        return sorted(set(self.layer_map.values()))


def _ascending(layers: list[int]) -> list[int]:
    if layers != sorted(set(layers)):
        raise ValueError("the layers must be in ascending order, with none repeated")
    return layers


Layers = Annotated[list[NonNegativeInt], Field(min_length=1), AfterValidator(_ascending)]


class WideSizes(Strict):
    token_rank: PositiveInt = 384  # the code's size, from the first of the sharer's layers
    context_rank: PositiveInt = 96  # and from each of the others
    prompt_readers: PositiveInt = 1  # how many of the prompt's last tokens read the message


class WideShape(WideSizes):
    sharer_layers: Layers
    receiver_layers: Layers


class BridgeConfig(_AdapterConfig):
    method: Literal["draft_kv"] = "draft_kv"
    layer_map: dict[NonNegativeInt, NonNegativeInt] = {}  # for the paper's form
    wide: WideShape | None = None
    max_draft_tokens: PositiveInt = 512
    evidence_prompt: str | None = None  # the system message for evidence that brings none
    answer_ratio: float | None = Field(None, gt=0, le=100)  # default answer cap over draft cap
    paced_layers: list[NonNegativeInt] | None = None  # each reads one draft token at a time
    source: Literal["draft", "prompt"] = "draft"  # whose KV is sent

    @property
    def receiver_layers(self) -> list[int]:
        return self.wide.receiver_layers if self.wide else super().receiver_layers

    @property
    def sharer_layers(self) -> list[int]:
        return self.wide.sharer_layers if self.wide else super().sharer_layers

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        if bool(self.layer_map) == bool(self.wide):
            raise ValueError("a bridge needs either a layer_map or a wide shape, and not both")
        paced = self.paced_layers or []
        if paced and (len(set(paced)) < len(paced) or not set(paced) < set(self.layer_map)):
            raise ValueError("paced_layers must be some, but not all, of the layer_map's")
        if paced and self.source == "prompt":
            raise ValueError("paced_layers follow a draft, so the source cannot be the prompt")
        return self


class FuserShape(Strict):
    hidden_dim: PositiveInt = 1024
    intermediate_dim: PositiveInt = 1024
    depth: int = Field(3, ge=2, le=64)  # the authors' `num_layers`
    form: Literal["project", "fuse", "gate"] = "gate"  # the paper's ablations, then its method


class FuserConfig(FuserShape, _AdapterConfig):
    method: Literal["c2c"] = "c2c"
    alignment: Alignment = "none"
    projected_width: PositiveInt | None = None  # an MLP first maps the sharer's KV to this


class LatentConfig(FuserShape):
    """Every sharer projects into one space, which every receiver fuses from."""

    format_version: Literal[1] = 1
    method: Literal["c2c_latent"] = "c2c_latent"
    sharers: list[ModelSpec] = Field(min_length=1)
    receivers: list[ModelSpec] = Field(min_length=1)
    latent_width: PositiveInt
    alignments: list[list[Alignment]]  # by sharer, then receiver

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if not all(spec.name and spec.layers for spec in (*self.sharers, *self.receivers)):
            raise ValueError("each model needs its name and layers")
        if [len(row) for row in self.alignments] != [len(self.receivers)] * len(self.sharers):
            raise ValueError(
                "alignments needs a row for each sharer, and a column for each receiver"
            )
        return self


AdapterConfig = Annotated[BridgeConfig | FuserConfig | LatentConfig, Field(discriminator="method")]
