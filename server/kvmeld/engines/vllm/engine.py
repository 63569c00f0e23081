"""Starts one vLLM engine for each model, in its own process, and routes jobs to them."""

import asyncio
import gc
import logging
import math
from collections import deque
from collections.abc import AsyncGenerator, Collection, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from kvmeld.engines.budget import Budget
from kvmeld.engines.interface import Job, Output, Sampling
from kvmeld.engines.options import EngineOptions
from kvmeld.engines.vllm import arguments
from kvmeld.engines.vllm.memory import share_out
from kvmeld.engines.vllm.self_check import self_check
from kvmeld_adapters.errors import InputError
from kvmeld_adapters.models import LanguageModel
from kvmeld_kernels.hook import sliding_windows

if TYPE_CHECKING:
    from kvmeld.engines.vllm.client import Client

log = logging.getLogger(__name__)


def require_exact_gaps(model: LanguageModel) -> None:
    """vLLM measures a sliding window in tokens, and aligned C2C measures it in positions."""
    if any(sliding_windows(model.config)):
        raise InputError(
            f"vLLM cannot serve a fuser with token alignment exactly on {model.name}, "
            "which has sliding windows: give --engine embedded"
        )


class VllmEngine:
    """Implements `engines.interface.Engine`. It belongs to the event loop that started it."""

    def __init__(self, options: EngineOptions, arena_bytes: int) -> None:
        self.device, self.dtype, self.arena = options.device, options.dtype, Budget(arena_bytes)
        self.clients: dict[LanguageModel, Client] = {}

    @classmethod
    async def start(
        cls,
        side_layers: Mapping[LanguageModel, Collection[int]],
        options: EngineOptions,
        by_name: Mapping[str, dict[str, Any]],
        speculators: Mapping[LanguageModel, LanguageModel] | None = None,
    ) -> Self:
        """`by_name` holds users' engine arguments, keyed by a model's Hub name or folder.

        vLLM speculates for all of a model's jobs or none, so `speculators` is fixed here.
        """
        given = _match(by_name, side_layers)
        arena_bytes, allowances = share_out(given, options, speculators or {})
        arguments.prepare(options)
        from kvmeld.engines.vllm.client import Client

        configs = {}
        for model, allowance in allowances.items():  # all of them, before any slow start
            try:
                configs[model] = arguments.engine_config(model, options, allowance, given[model])
            except InputError as error:
                raise InputError(f"{model.name}: {error}") from error
        engine = cls(options, arena_bytes)
        with ExitStack() as on_failure:
            on_failure.callback(engine.close)
            for model, config in configs.items():
                log.info("Starting vLLM for %s", model.name)
                layers = sorted(side_layers[model])
                try:
                    client = engine.clients[model] = Client(model, config, layers)
                    await client.attach(
                        allowances[model].arena_pages, engine.device, options.compile
                    )
                    await self_check(client.run, model, layers)
                except Exception as error:  # errors from vLLM's processes arrive untyped
                    hint = " (try --no-speculation)" if allowances[model].speculator else ""
                    raise InputError(
                        f"{model.name} cannot be served on vLLM{hint}: {error}"
                    ) from error
            on_failure.pop_all()
        return engine

    def context(self, model: LanguageModel) -> int:
        return self.clients[model].context

    def capacity(self, model: LanguageModel) -> int:
        return 2**62  # a side memory lies in the arena, and takes no blocks

    def objection(self, model: LanguageModel, sampling: Sampling) -> str | None:
        if not self.clients[model].speculates:
            return None
        seeded = sampling.seed is not None and not sampling.greedy and self.device.type == "cpu"
        fields = {"min_p": sampling.min_p, "logit_bias": sampling.logit_bias, "seed": seeded}
        if used := [name for name, value in fields.items() if value]:
            return (
                f"vLLM cannot apply {used[0]} to {model.name} unless served with --no-speculation"
            )
        return None

    def usage(self) -> float:
        own = self.arena.used / self.arena.total
        return max(own, *(client.usage() for client in self.clients.values()))

    def run(self, job: Job) -> AsyncGenerator[Output, None]:
        return self.clients[job.model].run(job)

    async def wait_for_failure(self, stall_seconds: float) -> None:
        clients = self.clients.values()
        readers = [client.llm.output_handler for client in clients]
        recent: deque[list[int | None]] = deque(maxlen=math.ceil(stall_seconds) + 1)
        while not (await asyncio.wait(readers, timeout=1, return_when=asyncio.FIRST_COMPLETED))[0]:
            recent.append([client.progress() for client in clients])
            stuck = (len(set(seen)) == 1 and None not in seen for seen in zip(*recent, strict=True))
            if len(recent) == recent.maxlen and any(stuck):
                return

    def close(self) -> None:
        while self.clients:
            self.clients.popitem()[1].llm.shutdown()
        gc.collect()  # vLLM's finalizers fail if they are left until the interpreter exits


def _match(
    by_name: Mapping[str, dict[str, Any]], models: Collection[LanguageModel]
) -> dict[LanguageModel, dict[str, Any]]:
    given: dict[LanguageModel, dict[str, Any]] = {model: {} for model in models}
    for name, values in by_name.items():
        folder = Path(name).expanduser().resolve()
        named = [m for m in models if name in (m.name, m.spec.reference) or folder == m.folder]
        if not named:
            served = ", ".join(model.name for model in models)
            raise InputError(f"`vllm` has arguments for {name}, but the models are {served}")
        given |= {model: {k.replace("-", "_"): v for k, v in values.items()} for model in named}
    return given
