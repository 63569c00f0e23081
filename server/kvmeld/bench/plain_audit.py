"""An audit on the server's engine, beside the same audit on plain."""

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.progress import Progress

from kvmeld.audit.adapter_only import AdapterOnly
from kvmeld.audit.backend import Answer
from kvmeld.audit.plan import AuditPlan
from kvmeld.audit.session import Workplace, audit, audit_served
from kvmeld.bench.plain import Plain
from kvmeld.methods.pair import load_pairs
from kvmeld.methods.turn import Control
from kvmeld.request import ChatRequest
from kvmeld.settings import load_settings
from kvmeld.workers.build import engine_options
from kvmeld_adapters.cache import DiskCache
from kvmeld_adapters.data.load import load_rows
from kvmeld_adapters.messages import Ask, Message
from kvmeld_adapters.meter import Meter
from kvmeld_adapters.models import LanguageModel


class PlainBackend:
    """Implements the audit's `Backend`. It too makes each draft once."""

    def __init__(self, plain: Plain) -> None:
        self._plain = plain

    def context(self, model: LanguageModel) -> int:
        return model.config.max_position_embeddings

    def messages(self, asks: Sequence[Ask], layers: list[int]) -> list[Message]:
        return [self._plain.message(ask, layers) for ask in asks]

    def answer(self, requests: Sequence[tuple[ChatRequest, Control]]) -> list[Answer]:
        answers, pair = [], self._plain.pair
        for request, control in requests:
            tokens, first, *_, logprobs = self._plain.answer(request, control)
            model = pair.sharer if request.method == "sharer_only" else pair.receiver
            scores = first[list(control.score)].tolist()
            answers.append(Answer(model.tokenizer.decode(tokens), scores, logprobs, 0, len(tokens)))
        return answers


def run_audits(flags: dict[str, Any], data: str, max_draft_tokens: int) -> dict[str, float]:
    """Each starts with no cached draft, and its time includes loading the models."""
    plan = AuditPlan(data=[data], limit=16, max_draft_tokens=max_draft_tokens)
    settings, rows = load_settings(None, **flags), [load_rows(data)]
    options = engine_options(settings)

    def on_plain(place: Workplace) -> dict[str, Any]:
        (pair,) = load_pairs(settings.models, options.device, options.dtype)
        backend, adapter_only = PlainBackend(Plain(pair, options.device, options.dtype)), None
        if pair.bridge:
            decoder = pair.receiver.load_hooked(options.device, options.dtype)
            adapter_only = AdapterOnly(pair.bridge.adapter, pair.receiver, decoder, batch_tokens=1)
        return audit(pair, plan, rows, backend, adapter_only, options.dtype, place)

    seconds, scores = {}, {}
    for name, run in (
        ("kvmeld", lambda p: audit_served(settings, plan, rows, p)),
        ("plain", on_plain),
    ):
        with tempfile.TemporaryDirectory() as scratch:
            cache, meter = DiskCache(Path(scratch, "cache"), 2**40), Meter(Progress(disable=True))
            began = time.perf_counter()
            report = run(Workplace(Path(scratch, "out"), cache, meter, ""))
            seconds[f"seconds on {name}"] = time.perf_counter() - began
            scores[name] = report["datasets"][0]["scores"]
    ours, plain = seconds.values()
    apart = max(abs(score - scores["plain"][key]) for key, score in scores["kvmeld"].items())
    return seconds | {"times as fast": plain / ours, "points between their scores, at most": apart}
