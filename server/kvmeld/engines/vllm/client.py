"""One model on one vLLM engine: turns jobs into vLLM's requests, and its outputs into ours."""

import asyncio
import pickle
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from vllm import SamplingParams
from vllm.inputs import tokens_input
from vllm.sampling_params import MAX_LOGPROB_TOKEN_IDS, RequestOutputKind, StructuredOutputsParams
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.executor import Executor
from vllm.v1.metrics.loggers import StatLoggerBase

from kvmeld.engines.interface import Finish, Job, Output, Sampling
from kvmeld.engines.vllm import cpu_seeds
from kvmeld.engines.vllm.arena import SharedArena, rope_at
from kvmeld.engines.vllm.instructions import Instructions, Region
from kvmeld_adapters.models import LanguageModel
from kvmeld_kernels.rope import shift, unrotate
from kvmeld_kernels.side import Pace


class _Stats(StatLoggerBase):
    usage, preemptions, steps = 0.0, 0, 0
    guessed = accepted = 0  # since they were last taken

    def __init__(self) -> None:
        pass

    def record(self, scheduler_stats: Any, iteration_stats: Any, *args: Any, **kwargs: Any) -> None:
        self.steps += 1
        if scheduler_stats:
            self.usage = scheduler_stats.kv_cache_usage
            if speculation := scheduler_stats.spec_decoding_stats:
                self.guessed += speculation.num_draft_tokens
                self.accepted += speculation.num_accepted_tokens
        if iteration_stats:
            self.preemptions += iteration_stats.num_preempted_reqs

    def log_engine_initialized(self) -> None:
        pass


class Client:
    arena: SharedArena

    def __init__(self, model: LanguageModel, config: Any, side_layers: list[int]) -> None:
        self.model, self.side_layers, self.stats = model, side_layers, _Stats()
        loggers = [lambda *args, **kwargs: self.stats]
        self.llm = AsyncLLM(config, Executor.get_class(config), False, stat_loggers=loggers)
        # vLLM's last position goes to the step that gives a draft's last token its KV.
        self.context: int = config.model_config.max_model_len - 1
        self.speculates = config.speculative_config is not None
        self._retiring: set[asyncio.Task[None]] = set()

    async def attach(self, pages: int, device: torch.device, compile: bool) -> None:
        handles = await self.llm.collective_rpc(
            "kvmeld_attach", args=(pages, self.side_layers, compile)
        )
        shards = [pickle.loads(handle) for handle in handles]
        layers, heads, head_dim = self.model.shape
        _, _, own_heads, _, own_dim = shards[0].arena.shape
        found = len(shards[0].rope_tables), own_heads, own_dim
        if found != (layers, max(heads // len(shards), 1), head_dim):
            raise ValueError(f"vLLM's layers, KV heads and head size are {found} on each rank")
        self.arena = SharedArena(shards, heads, device)

    def usage(self) -> float:
        ranges = self.arena.ranges
        return max(self.stats.usage, sum(map(len, ranges.held)) / ranges.pages)

    def progress(self) -> int | None:
        """A number that changes with each step, or None while there is nothing to do."""
        return self.stats.steps if self.llm.output_processor.has_unfinished_requests() else None

    async def run(self, job: Job) -> AsyncGenerator[Output, None]:
        started = time.perf_counter()
        pages = await self.arena.ranges.allocate(self._lay_out(job, 0)[1])
        queued = time.perf_counter() - started
        instructions, _ = self._lay_out(job, pages.start)
        finish: Finish | None = None if job.sampling else "length"
        count = 0
        async with self._submit(job, instructions, pages) as results, aclosing(results):
            async for output in results:
                # vLLM counts guesses by step, so the next job to hear from it reports them.
                output = output._replace(guessed=self.stats.guessed, accepted=self.stats.accepted)
                output = output._replace(queued=output.queued + queued)
                queued = self.stats.guessed = self.stats.accepted = 0
                if finish:  # this token is unwanted: its step gave the previous one its KV
                    kv = self._read(job, instructions, count) if job.capture else None
                    yield output._replace(token=None, finish=finish, kv=kv)
                    return
                assert job.sampling and output.token is not None
                count += 1
                finish = job.sampling.finish(output.token, count)
                yield output._replace(finish=None if job.capture else finish)
                if finish and not job.capture:
                    return
        raise RuntimeError(f"vLLM ended a request on {self.model.name} early")

    def _lay_out(self, job: Job, page: int) -> tuple[Instructions, int]:
        """Place the job's KV from `page` on. Returns the first page past it, too."""

        def place(layers: list[int], start: int, end: int) -> Region:
            nonlocal page
            region = Region(page, layers, start, end)
            page = region.pages.stop
            return region

        resume = side = capture = None
        if job.resume is not None:
            resume = place(list(range(len(job.resume))), 0, job.resume.shape[2])
        if job.side:
            side = place(self.side_layers, 0, job.side.kv.shape[2])
        if job.capture:
            capture = place(job.capture.layers, job.capture.start, job.most_tokens)
        gaps = _gaps(job)
        lags = [lag for i, p in enumerate(job.positions or ()) if (lag := i + gaps - p)]
        stop_ids = list(job.sampling.stop_ids) if job.sampling and capture else []
        pace = job.side.pace if job.side else Pace()
        return Instructions(resume, side, capture, lags, stop_ids, pace), page

    @torch.inference_mode()
    def _write(self, job: Job, instructions: Instructions) -> None:
        if instructions.resume and job.resume is not None:
            layers = instructions.resume.layers
            self.arena.write(instructions.resume, self._shifted(job.resume, layers, _gaps(job), -1))
        if instructions.side and job.side:
            self.arena.write(instructions.side, job.side.spread(self.side_layers))

    @torch.inference_mode()
    def _read(self, job: Job, instructions: Instructions, sampled: int) -> Tensor:
        assert instructions.capture and job.capture
        region = instructions.capture._replace(end=len(job.ids) + sampled)
        kv = self._shifted(self.arena.read(region), region.layers, _gaps(job), 1)
        if not job.capture.rope:
            given = list(job.positions or range(len(job.ids)))
            positions = [*given, *range(given[-1] + 1, given[-1] + 1 + sampled)][region.start :]
            where = torch.tensor(positions, dtype=torch.long, device=kv.device)
            for keys, layer in zip(kv[:, 0], region.layers, strict=True):
                keys.copy_(unrotate(keys, rope_at(self.arena.rope_tables[layer], where)))
        return kv

    def _shifted(self, kv: Tensor, layers: list[int], gaps: int, direction: int) -> Tensor:
        if gaps:
            kv, distance = kv.clone(), torch.tensor([gaps], device=kv.device)
            for keys, layer in zip(kv[:, 0], layers, strict=True):
                keys.copy_(shift(keys, rope_at(self.arena.rope_tables[layer], distance), direction))
        return kv

    @asynccontextmanager
    async def _submit(
        self, job: Job, instructions: Instructions, pages: range
    ) -> AsyncIterator[AsyncGenerator[Output, None]]:
        """However the block ends, vLLM drops the request, and only then are `pages` freed."""
        adding = None
        try:
            self._write(job, instructions)
            name = uuid.uuid4().hex
            # KV that was resumed, moved or computed under a side memory is this job's alone.
            private = instructions.resume or instructions.side or instructions.lags
            prompt = tokens_input(list(job.ids), cache_salt=name if private else job.scope or None)
            params = _params(job, instructions, self.arena.device, self.speculates)
            adding = asyncio.ensure_future(self.llm.add_request(name, prompt, params))
            yield _results(await asyncio.shield(adding))
        finally:
            self._retiring.add(task := asyncio.create_task(self._retire(adding, pages)))
            task.add_done_callback(self._retiring.discard)

    async def _retire(self, adding: "asyncio.Future[Any] | None", pages: range) -> None:
        with suppress(Exception):  # a request that was refused, or whose engine died, holds nothing
            if adding:
                await self.llm.abort((await adding).request_id, internal=True)
                if pages:
                    await self.llm.collective_rpc("kvmeld_fence")
        self.arena.ranges.free(pages)


def _gaps(job: Job) -> int:
    return job.positions[-1] + 1 - len(job.ids) if job.positions else 0


def _params(job: Job, instructions: Instructions, device: torch.device, speculates: bool) -> Any:
    sampling = job.sampling or Sampling(0)
    extra = {"kv_transfer_params": instructions.to_params()} if instructions.matter else {}
    if sampling.seed is not None and not sampling.greedy and device.type == "cpu":
        sampling, more = cpu_seeds.take_over(sampling)
        extra |= more
    few_scores = 0 < len(job.score) <= MAX_LOGPROB_TOKEN_IDS and not speculates
    capture = job.capture
    return SamplingParams(
        max_tokens=sampling.max_tokens + bool(capture or not job.sampling),
        stop_token_ids=[] if capture else list(sampling.stop_ids),
        ignore_eos=True,
        temperature=0.0 if sampling.greedy else sampling.temperature,
        top_k=sampling.top_k,
        top_p=sampling.top_p or 1.0,
        min_p=sampling.min_p,
        repetition_penalty=sampling.repetition_penalty,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        logit_bias=dict(sampling.logit_bias) or None,
        structured_outputs=job.grammar and StructuredOutputsParams(grammar=job.grammar.lark),
        seed=None if sampling.seed is None else sampling.seed % 2**63,  # to vLLM, -1 is no seed
        logprob_token_ids=list(job.score) if few_scores else None,
        logprobs=None if few_scores else -1 if job.score else job.top,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
        # Tokens found in the prefix cache never pass the hook: see also `Connector`.
        skip_reading_prefix_cache=bool(capture and not capture.start and job.resume is None),
        extra_args=extra,
    )


async def _results(collector: Any) -> AsyncGenerator[Output, None]:
    """Each token. The first tells of its wait in vLLM's queue, and of the prefix cache."""
    queued, cached = None, 0
    while True:
        result = collector.get_nowait() or await collector.get()
        if queued is None:
            queued = max(result.metrics.scheduled_ts - result.metrics.queued_ts, 0.0)
            cached = result.num_cached_tokens or 0
        (output,) = result.outputs
        for index, token in enumerate(output.token_ids):
            found = output.logprobs[index].items() if output.logprobs else ()
            logprobs = {candidate: entry.logprob for candidate, entry in found} or None
            yield Output(token, logprobs=logprobs, queued=queued, cached=cached)
            queued, cached = 0.0, 0
        if result.finished:
            return
