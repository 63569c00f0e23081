"""Loads the models, shares out KV memory, and steps them in turn on the caller's event loop."""

import asyncio
import logging
import traceback
from collections.abc import AsyncGenerator, Collection, Mapping
from contextlib import suppress
from dataclasses import replace

import torch

from kvmeld.engines.budget import Budget
from kvmeld.engines.embedded.compiled import compile_layers
from kvmeld.engines.embedded.graphs import GraphedSteps, cuda_recorder
from kvmeld.engines.embedded.one_token import OneTokenSteps, is_small
from kvmeld.engines.embedded.paged_model import PagedModel
from kvmeld.engines.embedded.pages import Pages
from kvmeld.engines.embedded.runner import Runner
from kvmeld.engines.embedded.scheduler import Scheduler
from kvmeld.engines.embedded.speculation import MOST_GUESSES, Speculation
from kvmeld.engines.interface import Capture, Job, Output, Sampling
from kvmeld.engines.options import CPU_KV_BYTES, EngineOptions, too_little_memory
from kvmeld_adapters.models import LanguageModel
from kvmeld_kernels.aot import CompileError
from kvmeld_kernels.linear import freeze_linears
from kvmeld_kernels.paged import kernels_for
from kvmeld_kernels.paged_compiled import CompiledKernels
from kvmeld_kernels.side import SideMemory

log = logging.getLogger(__name__)

_SERVING_CPU_BYTES = 3 * 10**9  # of KV: with it full, the bundled pair stays under 8 GB
_ARENA_SHARE = 0.25
_CUDA_FREE_SHARE = 0.8  # the rest is for activations and CUDA graphs
_COMMITTED_BYTES = 2**30  # of each pool at most, so that the first requests take no page faults
_MOST_PAGES = 2**20  # past this, a tiny model's free list would outweigh its use
_PROBES = 3  # one probe can fail only because it shared a step with a job that ran out of memory


class EmbeddedEngine:
    """Implements `engines.interface.Engine`."""

    def __init__(
        self, side_layers: Mapping[LanguageModel, Collection[int]], options: EngineOptions
    ) -> None:
        """Load each model in `side_layers`, ready to read a side memory at the layers given."""
        self.options, self.device, self.dtype = options, options.device, options.dtype
        cuda = self.device.type == "cuda"
        if cuda:
            torch.cuda.set_device(self.device)  # Triton launches on the current device
        decoders = {}
        for model in side_layers:
            log.info("Loading %s", model.name)
            decoders[model] = model.load_hooked(self.device, self.dtype)
            freeze_linears(decoders[model].model)

        pages = self._share_out_memory(side_layers)
        kernels = kernels_for(self.device)
        step_tokens = options.step_tokens or (2048 if cuda else 256)
        most_idle = None if cuda else options.cpu_prefix_tokens // options.page_size
        self.runners = {
            model: Runner(
                PagedModel(decoders[model], kernels, pages, options.page_size, layers),
                Scheduler(
                    Pages(pages, most_idle), options.page_size, step_tokens, options.max_running
                ),
            )
            for model, layers in side_layers.items()
        }
        self._speculation = Speculation(self.runners)
        self._stepper: asyncio.Task[None] | None = None
        self._crash: Exception | None = None  # what ended the stepper
        self._suspects: set[LanguageModel] = set()  # their step failed
        self._trouble = asyncio.Event()
        for model in self.runners:
            if options.compile:
                self._compile(model)
            self._warm_up(model)

    def context(self, model: LanguageModel) -> int:
        limit = model.config.max_position_embeddings
        return min(limit, self.options.max_model_len or limit, self.capacity(model))

    def capacity(self, model: LanguageModel) -> int:
        # One page is spare: a side memory and its sequence each round up.
        return (self.runners[model].scheduler.pages.total - 1) * self.options.page_size

    def objection(self, model: LanguageModel, sampling: Sampling) -> str | None:
        return None

    def usage(self) -> float:
        schedulers = (runner.scheduler for runner in self.runners.values())
        pools = (1 - s.pages.free / s.pages.total for s in schedulers)
        return max(self.arena.used / self.arena.total, *pools)

    async def run(self, job: Job) -> AsyncGenerator[Output, None]:
        if self._crash:
            raise RuntimeError("the engine has crashed") from self._crash
        if job.most_tokens + (job.side.kv.shape[2] if job.side else 0) > self.capacity(job.model):
            raise ValueError(f"the job can never fit in the KV pages of {job.model.name}")
        if job.speculator and job.most_tokens + 4 * MOST_GUESSES > self.context(job.speculator):
            job = replace(job, speculator=None)
        runner = self.runners[job.model]
        sequence = runner.add(job)
        outputs = runner.outputs[sequence]
        if self._stepper is None or self._stepper.done():
            self._stepper = asyncio.create_task(self._step_until_crash())
        try:
            while True:
                output = await outputs.get()
                if isinstance(output, Exception):
                    raise output
                yield output
                if output.finish:
                    return
        finally:
            runner.remove(sequence)
            self._speculation.drop(sequence)

    async def wait_for_failure(self, stall_seconds: float) -> None:
        """A failed step fails only its own jobs, unless the model can no longer run any."""
        while not self._crash:
            if not self._suspects:
                await self._trouble.wait()
                self._trouble.clear()
            elif not await self._can_run(model := self._suspects.pop()):
                log.error("Every step of %s fails", model.name)
                return

    async def _can_run(self, model: LanguageModel) -> bool:
        for _ in range(_PROBES):
            with suppress(Exception):
                async for _ in self.run(Job(model, [0], Sampling(1))):
                    pass
                return True
        return False

    def close(self) -> None:
        """There is nothing to stop: the stepper ends with the last job."""

    async def _step_until_crash(self) -> None:
        """An error outside a model's step leaves the schedulers in no known state."""
        try:
            await self._step_until_idle()
        except Exception as error:
            where = "".join(traceback.format_tb(error.__traceback__))
            log.error("The engine's loop raised %s at\n%s", type(error).__name__, where)
            self._crash = error
            self._trouble.set()
            for runner in self.runners.values():
                for outputs in runner.outputs.values():
                    outputs.put_nowait(error)

    async def _step_until_idle(self) -> None:
        while any(runner.outputs for runner in self.runners.values()):
            for model, runner in self.runners.items():
                if runner.outputs and self._speculation.offer(runner):
                    with torch.inference_mode():
                        if not runner.step():
                            self._suspects.add(model)
                            self._trouble.set()
                    self._speculation.follow(runner)
                    # Arrivals, hand-offs and cancellations each take a few turns of the loop.
                    for _ in range(4):
                        await asyncio.sleep(0)

    def _share_out_memory(self, models: Collection[LanguageModel]) -> int:
        """Set up the arena, and return how many pages each model gets: the same for all."""
        on_a_cpu = _SERVING_CPU_BYTES if self.options.interactive else CPU_KV_BYTES
        total = self.options.kv_cache_bytes or on_a_cpu
        if self.device.type == "cuda" and not self.options.kv_cache_bytes:
            torch.cuda.empty_cache()
            total = int(torch.cuda.mem_get_info(self.device)[0] * _CUDA_FREE_SHARE)
        self.arena = Budget(int(total * _ARENA_SHARE))
        token_bytes = sum(model.kv_bytes(self.dtype) for model in models)
        pages = (total - self.arena.total) // (token_bytes * self.options.page_size)
        if (pages - 2) * self.options.page_size < 32:
            raise too_little_memory(total, token_bytes)
        return min(pages, _MOST_PAGES)

    def _compile(self, model: LanguageModel) -> None:
        runner, cuda = self.runners[model], self.device.type == "cuda"
        paged, scheduler = runner.model, runner.scheduler
        log.info("Compiling %s", model.name)
        pages = scheduler.pages_for(self.options.cpu_prefix_tokens) * self.options.interactive
        paged.pool[:, : min(pages, _COMMITTED_BYTES // paged.pool[:, 0].nbytes)].zero_()
        try:
            paged.layers = compile_layers(paged.decoder)
            if not cuda:
                paged.kernels = CompiledKernels(paged.caches[0], model.config.num_attention_heads)
            if not cuda and self.options.interactive and is_small(paged.decoder):
                runner.forward = OneTokenSteps(paged)
        except CompileError as error:
            log.warning("%s will run uncompiled, and more slowly: %s", model.name, error)
        if cuda:
            # A side memory can be as long as any sharer's context.
            pages = scheduler.pages_for(max(map(self.context, self.runners)))
            with torch.inference_mode():
                sizes = scheduler.max_running, scheduler.step_tokens, pages
                runner.forward = GraphedSteps(paged, *sizes, cuda_recorder())

    @torch.inference_mode()
    def _warm_up(self, model: LanguageModel) -> None:
        """Take each path once, so that no request is the first to."""
        runner = self.runners[model]
        layers = runner.model.side_layers
        kv = runner.model.pool.new_zeros(len(layers), 2, 2, *model.shape[1:])
        side = SideMemory(layers, kv) if layers else None
        job = Job(model, [0] * 4, Sampling(2), side=side, capture=Capture([0], rope=False))
        outputs = runner.outputs[runner.add(job)]
        while runner.outputs:
            runner.step()
        while not outputs.empty():
            if isinstance(error := outputs.get_nowait(), Exception):
                raise error
