"""How long each of the costliest requests holds up a stream, on a server with capped memory."""

import asyncio
import json
import sys
from collections.abc import Awaitable
from itertools import pairwise
from pathlib import Path

import httpx
import psutil

from kvmeld.bench import shapes
from kvmeld.bench.costly_requests import Case, costly_requests
from kvmeld.bench.local_server import local_server, serve_arguments
from kvmeld.bench.memory import resident, watch_memory
from kvmeld.bench.senders import Send, over_http
from kvmeld.bench.workloads import Json, random_bridge
from kvmeld.settings import load_settings
from kvmeld_adapters.errors import InputError

CONTEXT = 8192  # the bundled pair's
MEMORY_CAP = 2**30  # what each of the server's processes may allocate once it is ready

_TEMPLATE = (  # it prints everything that a request can put in a prompt
    "{{ tools | tojson if tools }}{% for m in messages %}<|start|>{{ m.role }}{{ m.tool_call_id }}"
    "\n{{ m.content }}{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}"
    "</tool_call>{% endfor %}<|end|>{% endfor %}<|start|>assistant\n"
)
_STREAM = {
    "messages": [{"role": "user", "content": "river"}],
    "method": "receiver_only",
    "temperature": 0,
    "ignore_eos": True,
    "max_tokens": 32,
}


async def run_stalls(flags: Json, scratch: Path) -> dict[str, float]:
    """The models are tiny, so that their arithmetic hides little of the server's own work."""
    if sys.platform != "linux":
        raise InputError("--limits caps the server's memory in a way that needs Linux")
    model = str(shapes.resolve(f"{shapes.PREFIX}tiny", scratch))
    Path(model, "chat_template.jinja").write_text(_TEMPLATE, encoding="utf-8")
    flags = flags | {"adapter": random_bridge(scratch, model, model), "max_model_len": CONTEXT}
    with local_server(*serve_arguments(flags)) as server:
        pid, stream = server.process.pid, over_http(server.url)
        await stream(_STREAM)
        _cap_memory(pid)
        figures = {"ms, with no other request": await _stall(stream, asyncio.sleep(1))}
        ready = resident(pid)
        with watch_memory(pid) as memory:
            for case in costly_requests(load_settings(None), CONTEXT):
                content = json.dumps(case.body, ensure_ascii=False).encode()
                request = asyncio.to_thread(_post, server.url, case, content)
                figures[f"ms beside {case.name}"] = await _stall(stream, request)
    return figures | {
        "ms, the worst stall": max(figures.values()),
        "MB more memory at the peak": (max(memory) - ready) / 1e6,
    }


def _cap_memory(pid: int) -> None:
    server = psutil.Process(pid)
    for process in server, *server.children(recursive=True):
        cap = process.memory_info().data + MEMORY_CAP
        process.rlimit(psutil.RLIMIT_DATA, (cap, cap))


async def _stall(stream: Send, request: Awaitable[None]) -> float:
    """The longest wait for a token, in ms, of streams that follow each other until it ends."""
    task, waits = asyncio.ensure_future(request), list[float]()
    while not (waits and task.done()):
        timing = await stream(_STREAM)
        waits += [b - a for a, b in pairwise([timing.start, *timing.tokens])]
    await task
    return 1000 * max(waits)


def _post(url: str, case: Case, content: bytes) -> None:
    """A request that ends in another way than planned did not do the work to be timed."""
    response = httpx.post(f"{url}/v1/collaborate", content=content, timeout=None, trust_env=False)
    error = "" if response.is_success else response.json()["error"]["message"]
    if response.status_code != (400 if case.refusal else 200) or case.refusal not in error:
        raise InputError(f"{case.name} got {response.status_code}: {error or 'an answer'}")
