"""From settings to a running service."""

import logging
from dataclasses import replace
from importlib.util import find_spec

import torch

from kvmeld.engines.embedded.engine import EmbeddedEngine
from kvmeld.engines.interface import Engine
from kvmeld.engines.options import EngineOptions
from kvmeld.engines.vllm.engine import VllmEngine, require_exact_gaps
from kvmeld.methods.pair import Pair, can_speculate, load_pairs, side_layers
from kvmeld.methods.service import Service
from kvmeld.settings import Settings
from kvmeld_adapters.errors import InputError
from kvmeld_adapters.models import pick_device, pick_dtype

log = logging.getLogger(__name__)


def worker_device(settings: Settings, worker: int) -> torch.device:
    """Workers take the listed devices in turn, or else every GPU."""
    names = settings.devices
    if names in (["auto"], ["cuda"]) and torch.cuda.is_available():
        names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    devices = [pick_device(names[i % len(names)]) for i in range(settings.worker_count)]
    device = devices[worker]
    if device.type == "cuda" and devices.count(device) > 1 and not settings.kv_cache_memory:
        raise InputError(f"several workers share {device}, so give each its --kv-cache-memory")
    return device


def engine_options(settings: Settings, worker: int = 0) -> EngineOptions:
    device = worker_device(settings, worker)
    return EngineOptions(
        device,
        pick_dtype(settings.dtype, device),
        kv_cache_bytes=settings.kv_cache_memory,
        max_model_len=settings.max_model_len,
        max_running=settings.max_running,
        compile=not settings.eager,
    )


async def build_service(settings: Settings, worker: int = 0) -> Service:
    options = engine_options(settings, worker)
    pick_engine(settings, options.device.type == "cuda")  # before any download
    pairs = load_pairs(settings.models, options.device, options.dtype, settings.trust_remote_code)
    for index, pair in enumerate(pairs):
        speculator = pair.receiver if not settings.no_speculation and can_speculate(pair) else None
        pairs[index] = replace(pair, draft_limit=settings.max_draft_tokens, speculator=speculator)
    service = await start_service(settings, options, pairs)
    service.prepare_to_serve()
    return service


async def start_service(settings: Settings, options: EngineOptions, pairs: list[Pair]) -> Service:
    device = options.device
    name = pick_engine(settings, gpu=device.type == "cuda")
    log.info(
        "Using the %s engine on %s in %s", name, device, str(options.dtype).removeprefix("torch.")
    )
    layers = side_layers(pairs)
    engine: Engine
    if name == "vllm":
        _check_alignments(pairs)
        receivers = {pair.receiver for pair in pairs}  # a speculator cannot follow resumed KV
        speculators = {
            p.sharer: p.speculator for p in pairs if p.speculator and p.sharer not in receivers
        }
        engine = await VllmEngine.start(layers, options, settings.vllm, speculators)
    else:
        engine = EmbeddedEngine(layers, options)
    for model in layers:
        log.info("%s holds %d tokens a request", model.name, engine.context(model))
    return Service(pairs, engine, settings.max_running)


def pick_engine(settings: Settings, gpu: bool) -> str:
    installed = find_spec("vllm") is not None
    name = settings.engine
    if name == "auto":
        name = "vllm" if installed and gpu else "embedded"
    if name == "vllm" and not installed:
        raise InputError("vLLM is not installed: install kvmeld with its `vllm` extra")
    if name != "vllm" and settings.vllm:
        raise InputError("the settings under `vllm` would be ignored: give --engine vllm")
    return name


def _check_alignments(pairs: list[Pair]) -> None:
    for pair in pairs:
        if pair.aligner:
            require_exact_gaps(pair.receiver)
            require_exact_gaps(pair.fusers[0].sharer)
