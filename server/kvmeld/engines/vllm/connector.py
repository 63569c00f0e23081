"""The plugin's two entry points: a KV connector, and an extension of vLLM's workers."""

import logging
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
)

from kvmeld.engines.vllm.hook import Hook
from kvmeld.engines.vllm.instructions import Instructions, Load, Row

# When a matcher fails, this logger's warning quotes the answer and its schema.
logging.getLogger("vllm.v1.structured_output.backend_guidance").setLevel(logging.ERROR)


@dataclass
class Step(KVConnectorMetadata):
    rows: list[Row]


@dataclass
class _Tracked:
    request: Any
    instructions: Instructions
    to_load: range = range(0)
    is_first: bool = True


class Connector(KVConnectorBase_V1):
    """In the scheduler, it turns jobs' instructions into rows. In each rank, it hands them on."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._block_size = kv_cache_config.kv_cache_groups[0].kv_cache_spec.block_size
        self._jobs: dict[str, _Tracked] = {}
        self._too_cached: list[Any] = []
        self.hook: Hook | None = None

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        return True  # a full graph would replay attention without the hook

    # The scheduler's side.

    def on_new_request(self, request: Any) -> None:
        if params := request.kv_transfer_params:
            self._jobs[request.request_id] = _Tracked(request, Instructions.from_params(params))

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        job = self._jobs.get(request.request_id)
        if not job:
            return 0, False
        resume, _, capture, *_ = job.instructions
        if resume:
            return max(resume.end - num_computed_tokens, 0), False
        if capture and capture.start < min(num_computed_tokens, job.request.num_prompt_tokens):
            self._too_cached.append(request)  # tokens to capture would never pass the hook
            return None, False  # which makes vLLM ask again in its next step
        return 0, False

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if (job := self._jobs.get(request.request_id)) and (resume := job.instructions.resume):
            job.to_load = range(resume.end - num_external_tokens, resume.end)

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        rows = []
        while self._too_cached:
            self._too_cached.pop().skip_reading_prefix_cache = True
        for name, count in scheduler_output.num_scheduled_tokens.items():
            if job := self._jobs.get(name):
                _end_after_stop(job)
                rows.append(self._row(job, count, scheduler_output.kv_connector_block_state))
        return Step([row for row in rows if row])

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, None]:
        self._jobs.pop(request.request_id, None)
        return False, None

    def _row(self, job: _Tracked, count: int, block_state: Any) -> Row | None:
        resume, side, capture, lags, _, pace = job.instructions
        start = job.request.num_computed_tokens
        if not (side or capture or job.to_load or start < len(lags)):
            return None  # such as decoding after a resume, which is then exactly vLLM's own
        (blocks,), size = block_state.get_block_ids(job.request.request_id), self._block_size

        def slots(tokens: range) -> list[int]:
            return [blocks[token // size] * size + token % size for token in tokens]

        load = (
            Load(resume.slots(job.to_load), slots(job.to_load)) if resume and job.to_load else None
        )
        tokens = range(start, start + count)
        row = Row(
            start, slots(tokens), side, pace, capture, lags[start : tokens.stop], load, job.is_first
        )
        job.to_load, job.is_first = range(0), False
        return row

    # A rank's side. Only `bind_connector_metadata` is sure to run before each forward pass.

    def bind_connector_metadata(self, connector_metadata: Step) -> None:
        super().bind_connector_metadata(connector_metadata)
        if self.hook:
            self.hook.begin(connector_metadata.rows)

    def clear_connector_metadata(self) -> None:
        super().clear_connector_metadata()
        if self.hook:
            self.hook.begin([])

    def _nothing(self, *args: Any, **kwargs: Any) -> None:
        pass

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _nothing


def _end_after_stop(job: _Tracked) -> None:
    """Spare the steps that would run before the client's own abort arrives."""
    request, sampled = job.request, job.request.output_token_ids
    if len(sampled) and sampled[-1] in job.instructions.stop_ids:
        request.max_tokens = min(request.max_tokens, len(sampled) + 1)


class WorkerExtension:
    """vLLM mixes this into each rank's worker, where `collective_rpc` calls it."""

    def kvmeld_attach(self: Any, pages: int, side_layers: list[int], compile: bool) -> bytes:
        hook = Hook(self.get_model(), self.model_config.dtype, self.device, pages)
        hook.install(side_layers, compile)
        get_kv_transfer_group().hook = hook
        return hook.share()

    def kvmeld_fence(self) -> None:
        """Returns once every step sent before it has stopped touching the arena."""
        get_kv_transfer_group().hook.synchronize()
