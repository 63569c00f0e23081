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


def compare(flags: dict[str, str], plan: AuditPlan) -> dict[str, Any]:
    """Each starts with no cached draft, and its time includes loading the models."""
    settings, rows = load_settings(None, **flags), [load_rows(data) for data in plan.data]
    options = engine_options(settings)

    def on_plain(place: Workplace) -> dict[str, Any]:
        (pair,) = load_pairs(settings.models, options.device, options.dtype)
        backend, adapter_only = PlainBackend(Plain(pair, options.device, options.dtype)), None
        if pair.bridge:
            decoder = pair.receiver.load_hooked(options.device, options.dtype)
            adapter_only = AdapterOnly(pair.bridge.adapter, pair.receiver, decoder, batch_tokens=1)
        return audit(pair, plan, rows, backend, adapter_only, options.dtype, place)

    result: dict[str, Any] = {}
    for name, run in (
        ("kvmeld", lambda p: audit_served(settings, plan, rows, p)),
        ("plain", on_plain),
    ):
        with tempfile.TemporaryDirectory() as scratch:
            cache, meter = DiskCache(Path(scratch, "cache"), 2**40), Meter(Progress(disable=True))
            began, report = (
                time.perf_counter(),
                run(Workplace(Path(scratch, "out"), cache, meter, "")),
            )
            scores = [dataset["scores"] for dataset in report["datasets"]]
            result[name] = {"seconds": time.perf_counter() - began, "scores": scores}
    return result | {"speedup": result["plain"]["seconds"] / result["kvmeld"]["seconds"]}


def table(result: dict[str, Any]) -> str:
    lines = [f"{name:8}{result[name]['seconds']:>10.1f} s" for name in ("plain", "kvmeld")]
    return "\n".join(["audit", *lines, f"{'speed-up':8}{result['speedup']:>10.2f} x"])
