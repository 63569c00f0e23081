"""The conformance cases as served models and requests, and a service to ask in-process."""

import asyncio
import json
import shutil
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from kvmeld.bench.plain import Plain
from kvmeld.cli.main import app
from kvmeld.engines.embedded.engine import EmbeddedEngine
from kvmeld.engines.options import EngineOptions
from kvmeld.engines.vllm.engine import VllmEngine
from kvmeld.events import Delta, Done
from kvmeld.methods.pair import load_pairs, side_layers
from kvmeld.methods.service import Service
from kvmeld.methods.turn import Control
from kvmeld.request import ChatRequest
from kvmeld.settings import ModelEntry
from kvmeld_adapters.c2c import layer_maps
from kvmeld_adapters.c2c.fuser import Fuser
from kvmeld_adapters.checkpoints import native
from kvmeld_adapters.config import BridgeConfig, FuserConfig
from kvmeld_adapters.models import download_model, open_model, pick_device

ROOT = Path(__file__).parent / "conformance"
DEVICE = pick_device("auto")
GREEDY = {"temperature": 0, "repetition_penalty": 1, "ignore_eos": True, "max_tokens": 16}
WIDE = {"sharer_layers": [0, 2], "receiver_layers": [1, 2, 3], "token_rank": 24}
WIDE |= {"context_rank": 8, "prompt_readers": 2}

run = asyncio.Runner().run  # one loop for all tests: a vLLM engine belongs to its own


def read_cases(folder):
    return json.loads((ROOT / folder / "cases.json").read_text(encoding="utf-8"))


MODEL_CASES = read_cases("models")
ALL_CASES = {case["name"]: case for case in read_cases("c2c") + read_cases("draft_kv")}
# Typed control tokens stay text here, so that one case holds only from its token ids.
CASES = {name: case for name, case in ALL_CASES.items() if name != "aligned_special_tokens"}


@cache
def model(name):
    return open_model(download_model(str(ROOT / "models" / name)))


def user(text):
    return [{"role": "user", "content": text}]


def entry_for(case):
    if "bridge" in case:
        adapters = [{"path": str(ROOT / case["bridge"]), "sharer": str(ROOT / case["sharer"])}]
    else:
        alignment = case["alignment"] or "none"
        adapters = [
            {
                "path": str(ROOT / s["fuser"]),
                "sharer": str(ROOT / s["model"]),
                "alignment": alignment,
            }
            for s in case["sharers"]
        ]
    return {
        "name": case["name"],
        "receiver": str(ROOT / case["receiver"]),
        "fusion": case.get("fusion_mode") or "sequential",
        "adapters": adapters,
    }


def body_for(case):
    body = GREEDY | {"model": case["name"], "messages": case["messages"]}
    body |= {key: case[key] for key in ("sharer_messages", "max_draft_tokens") if key in case}
    if prefix := case["assistant_prefix"]:
        body["messages"] = [*case["messages"], {"role": "assistant", "content": prefix}]
        body["continue_final_message"] = True
    return body


def greedy_of(case):
    return case.get("greedy_pads_masked") or case["greedy"]


def engine_options(dtype=torch.float32, **options):
    return EngineOptions(DEVICE, dtype, **{"compile": False, "kv_cache_bytes": 2**27} | options)


def start_embedded(side_layers, **options):
    return EmbeddedEngine(side_layers, engine_options(**options))


def start_vllm(side_layers, arguments, speculators=None, **options):
    by_name = {lm.name: arguments for lm in side_layers}
    return run(VllmEngine.start(side_layers, engine_options(**options), by_name, speculators))


def make_service(entries, engine=None, dtype=torch.float32, running=64, **options):
    """Serve the entries on `engine`, or else on a new embedded one with these options."""
    pairs = load_pairs([ModelEntry(**entry) for entry in entries], DEVICE, dtype)
    engine = engine or start_embedded(side_layers(pairs), dtype=dtype, **options)
    return Service(pairs, engine, running)


def plain_answer(service, body):
    request = ChatRequest.model_validate(body)
    return Plain(service.pairs[request.model], DEVICE, torch.float32).answer(request)


class Reply(NamedTuple):
    tokens: list[int]
    text: str
    first: torch.Tensor  # log-probabilities for the first token
    finish: str
    done: Done
    logprobs: list[float]  # of its tokens


async def ask(service, body, control=Control()):  # noqa: B008 (it is immutable)
    request, events = ChatRequest.model_validate(body), []
    pair = service.pairs[request.model]
    answerer = pair.sharer if request.method == "sharer_only" else pair.receiver
    every = range(answerer.config.vocab_size)
    await service.answer(request, events.append, control._replace(score=every, scored=True))
    deltas = [event for event in events if isinstance(event, Delta)]
    text = "".join(delta.text for delta in deltas)
    return Reply(
        [d.token for d in deltas],
        text,
        torch.tensor([deltas[0].logprobs[i] for i in every]),
        deltas[-1].finish,
        events[-1],
        [d.logprobs[d.token] for d in deltas],
    )


def ask_all(service, bodies):
    """Send the requests together. Afterwards the service must hold nothing."""

    async def together():
        return await asyncio.gather(*(ask(service, body) for body in bodies))

    replies = run(together())
    run(assert_idle(service))
    return replies


async def assert_idle(service):
    if isinstance(service.engine, VllmEngine):  # whose processes report a moment later
        async with asyncio.timeout(60):
            while service.engine.usage():
                await asyncio.sleep(0.002)
        for client in service.engine.clients.values():
            assert (
                not client.arena.ranges.held
                and not client.llm.output_processor.has_unfinished_requests()
            )
    else:
        for runner in service.engine.runners.values():
            scheduler = runner.scheduler
            assert scheduler.pages.free == scheduler.pages.total
            assert not (scheduler.running or scheduler.waiting or runner.outputs)
    assert service.load() == (0, 0, 0)


def check_case(case, reply):
    assert_logits(reply.first, case["logits"])
    assert reply.tokens == greedy_of(case)
    assert reply.done.draft_ids == case.get("draft_ids", [])


def check_together(service, cases):
    """Every case at once, mixed with the same prompts on their receivers alone."""
    bodies = [body_for(case) for case in cases]
    replies = ask_all(service, bodies + [body | {"method": "receiver_only"} for body in bodies])
    for case, together, alone in zip(cases, replies, replies[len(cases) :], strict=False):
        check_case(case, together)
        assert_logits(alone.first, case["receiver_only_logits"])
        assert alone.tokens == case["receiver_only_greedy"]


def assert_close(actual, expected, tolerance=1e-4):
    expected = torch.as_tensor(expected).cpu()
    torch.testing.assert_close(actual.cpu(), expected, atol=tolerance, rtol=0)


def assert_logits(logprobs, logits):
    assert_close(logprobs, torch.as_tensor(logits).log_softmax(-1))


def kvmeld(*arguments):
    """Run a command in this process. Its errors are raised."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def noisy_twin(name, folder):
    """A copy of a model that mostly agrees with it."""
    shutil.copytree(ROOT / "models" / name, folder, copy_function=shutil.copyfile)
    weights, noise = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    noisy = {k: w * (1 + 0.03 * torch.randn(w.shape, generator=noise)) for k, w in weights.items()}
    save_file(noisy, folder / "model.safetensors")
    return folder


def random_entry(folder, method, sharer, receiver, gate=1.0, **settings):
    """Save a random adapter for two models, and return the entry that serves it as its folder."""
    torch.manual_seed(0)
    layer_map = layer_maps.depth_normalised(receiver.shape.layers, sharer.shape.layers)
    common = {"sharer": sharer.spec, "receiver": receiver.spec}
    common |= ({} if "wide" in settings else {"layer_map": layer_map}) | settings
    if method == "c2c":
        adapter = Fuser(FuserConfig(hidden_dim=16, intermediate_dim=24, **common))
    else:
        adapter = native.make_bridge(BridgeConfig(max_draft_tokens=20, **common))
        for weight in adapter.parameters():
            weight.data.normal_(std=sharer.shape.width**-0.5)
    adapter.gate_logit.data.fill_(gate)
    native.write(adapter, "", folder)
    return {"name": folder.name, "adapters": [{"path": str(folder)}]}
