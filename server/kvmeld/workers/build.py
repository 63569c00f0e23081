"""From settings to a running service."""

import logging

from kvmeld.engines.embedded.engine import EmbeddedEngine, EngineOptions
from kvmeld.methods.pair import load_pairs, side_layers
from kvmeld.methods.service import Service
from kvmeld.settings import Settings
from kvmeld_adapters.models import pick_device, pick_dtype

log = logging.getLogger(__name__)


def build_service(settings: Settings) -> Service:
    device = pick_device(settings.device)
    dtype = pick_dtype(settings.dtype, device)
    log.info("Using the embedded engine on %s in %s", device, str(dtype).removeprefix("torch."))
    pairs = load_pairs(settings.models, device, dtype)
    options = EngineOptions(
        device,
        dtype,
        kv_cache_bytes=settings.kv_cache_memory,
        max_model_len=settings.max_model_len,
        max_running=settings.max_running,
        compile=not settings.eager,
    )
    engine = EmbeddedEngine(side_layers(pairs), options)
    for model in engine.runners:
        log.info("%s holds %d tokens a request", model.name, engine.context(model))
    return Service(pairs, engine, settings.max_running, settings.max_waiting)
