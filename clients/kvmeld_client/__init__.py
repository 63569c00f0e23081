"""A typed client for a kvmeld server."""

from kvmeld_client.client import AsyncClient, Client
from kvmeld_client.types import Chunk, Collaboration, Completion, KvmeldError, Model, Options

__all__ = [
    "AsyncClient",
    "Chunk",
    "Client",
    "Collaboration",
    "Completion",
    "KvmeldError",
    "Model",
    "Options",
]
