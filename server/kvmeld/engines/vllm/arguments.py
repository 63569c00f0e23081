"""vLLM's environment and engine arguments: what we set, what users may set, and what is refused."""

import os
import sys
from typing import Any

from kvmeld.engines.options import MOST_JOBS, EngineOptions
from kvmeld.engines.vllm.memory import Allowance
from kvmeld_adapters.errors import InputError
from kvmeld_adapters.models import LanguageModel

TESTED_LINE = "0.32"
GUESSES = 4  # that a speculator makes for each step of a draft
PLUGIN = "kvmeld.engines.vllm.connector"
WORKER_EXTENSION = f"{PLUGIN}.WorkerExtension"

# Compiler passes that move RoPE, the cache write or output quantisation across the hook.
_FUSIONS = ["fuse_attn_quant", "fuse_rope_kvcache", "fuse_qk_norm_rope_kvcache"]

# Settings under which the hook would miss tokens or heads, with their only accepted values.
_UNSUPPORTED = {
    "pipeline_parallel_size": 1,
    "data_parallel_size": 1,
    "decode_context_parallel_size": 1,
    "prefill_context_parallel_size": 1,
    "enable_dbo": False,
    "ubatch_size": 0,
    "speculative_config": None,
    "kv_offloading_size": None,
    "kv_sharing_fast_prefill": False,
}


def prepare(options: EngineOptions) -> None:
    """Set the environment, which must precede vLLM's import, and check vLLM's version."""
    defaults = {
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "NCCL_SOCKET_IFNAME": "lo",
        "VLLM_LOGGING_LEVEL": "WARNING",
        "VLLM_LOGGING_STREAM": "ext://sys.stderr",
        "LLGUIDANCE_LOG_LEVEL": "0",  # its warnings quote the answer
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    }
    if options.device.type == "cpu":
        # The models share the cores, so none may pin its threads or keep a polling worker.
        defaults |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    os.environ.pop("VLLM_CPU_KVCACHE_SPACE", None)  # it would override the shared budget

    import vllm
    from vllm.platforms import current_platform

    if vllm.__version__.split(".")[:2] != TESTED_LINE.split("."):
        raise InputError(
            f"kvmeld's plugin is made for vLLM {TESTED_LINE}, and {vllm.__version__} may skip it "
            "silently: install kvmeld's `vllm` extra, or give --engine embedded"
        )
    if current_platform.device_type != options.device.type:
        raise InputError(f"this vLLM does not run on {options.device.type}: give --engine embedded")


def engine_config(
    model: LanguageModel, options: EngineOptions, allowance: Allowance, given: dict[str, Any]
) -> Any:
    from vllm.config import KVTransferConfig, StructuredOutputsConfig
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext

    longest = min(model.config.max_position_embeddings, allowance.tokens)
    ours = {
        "model": str(model.folder),
        "dtype": str(options.dtype).removeprefix("torch."),
        "max_model_len": min(longest, (options.max_model_len or longest) + 1),
        "kv_cache_memory_bytes": allowance.cache_bytes,
        "gpu_memory_utilization": 0.01,  # with the bytes given, it is only a start-up check
        "trust_remote_code": model.trust_code,
        "structured_outputs_config": StructuredOutputsConfig(backend="guidance"),
        "generation_config": "vllm",
        "logprobs_mode": "raw_logprobs",
        "max_logprobs": -1,
        "disable_hybrid_kv_cache_manager": True,  # C2C needs KV from outside sliding windows
        "worker_extension_cls": WORKER_EXTENSION,
        "kv_transfer_config": KVTransferConfig(
            kv_connector="Connector", kv_connector_module_path=PLUGIN, kv_role="kv_consumer"
        ),
    }
    if allowance.speculator:
        ours["speculative_config"] = {
            "method": "draft_model",
            "model": str(allowance.speculator.folder),
            "num_speculative_tokens": GUESSES,
            "num_speculative_tokens_per_batch_size": [
                (1, MOST_JOBS, GUESSES),
                (MOST_JOBS + 1, sys.maxsize, 0),
            ],
        }
        ours["async_scheduling"] = False  # the scheduler would not know where a step's tokens lie
    elif options.device.type == "cpu":
        ours["logits_processors"] = ["kvmeld.engines.vllm.cpu_seeds:SeededSampler"]
    if taken := sorted(ours.keys() & given.keys()):
        raise InputError(f"kvmeld sets {', '.join(taken)} itself: use its own flags")
    compilation = dict(given.get("compilation_config") or {})
    passes = dict.fromkeys(_FUSIONS, False) | compilation.get("pass_config", {})
    refused = [name for name, only in _UNSUPPORTED.items() if given.get(name, only) != only]
    if refused := refused + [name for name in _FUSIONS if passes[name]]:
        raise InputError(f"{', '.join(refused)} would let tokens bypass capture and side memory")
    defaults = {
        "max_num_seqs": min(options.max_running, options.step_tokens or options.max_running),
        "enforce_eager": not options.compile,
        "language_model_only": True,
        "device_ids": allowance.devices or None,
    }
    if options.step_tokens:
        defaults["max_num_batched_tokens"] = options.step_tokens
    compilation["pass_config"] = passes
    arguments = defaults | given | ours | {"compilation_config": compilation}
    try:
        return AsyncEngineArgs(**arguments).create_engine_config(UsageContext.OPENAI_API_SERVER)
    except Exception as error:  # vLLM validates with many types
        raise InputError(f"vLLM refused its arguments: {error}") from error
