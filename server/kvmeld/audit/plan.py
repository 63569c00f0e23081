"""An audit, as data."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from kvmeld_adapters.config import Names, Strict
from kvmeld_adapters.data.row import Kind
from kvmeld_adapters.data.wording import Evidence, Wordings

CONDITIONS = ("matched", "deranged", "receiver_only", "sharer_only", "t2t", "adapter_only")
SPLIT_TEST = "split_test"  # as a row's task


class AuditPlan(Strict):
    data: Names = Field(min_length=1)
    limit: PositiveInt | None = None  # rows of each dataset, drawn by the seed
    seed: int = Field(0, ge=0, lt=2**32)
    wording: Wordings = Field("audit", validate_default=True)  # type: ignore[assignment]
    scoring: Literal["logits", "generate"] = "logits"  # of multiple choice
    metric: Literal["f1", "exact_match"] = "f1"  # of free answers
    evidence: Evidence = "split"
    split_test: bool = True  # added for a bridge, on rows with one paragraph of evidence
    max_draft_tokens: PositiveInt | None = None
    max_tokens: PositiveInt | None = None
    route_tolerance: NonNegativeFloat = 1.0  # points that routing may give up

    def draft_tokens(self, kind: Kind) -> int:
        return self.max_draft_tokens or _USUAL_TOKENS.get(kind, 64)

    def answer_tokens(self, kind: Kind) -> int:
        return self.max_tokens or self.draft_tokens(kind)


_USUAL_TOKENS = {"math": 320, "chat": 128}
