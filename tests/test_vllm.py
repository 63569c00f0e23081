"""What is particular to the vLLM engine. Tests without the mark need no vLLM."""

import asyncio
import os
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from kvmeld.engines.options import EngineOptions
from kvmeld.engines.vllm import arguments
from kvmeld.engines.vllm.arena import Ranges, Shard, SharedArena
from kvmeld.engines.vllm.engine import VllmEngine
from kvmeld.engines.vllm.instructions import PAGE_SIZE, Region
from kvmeld.engines.vllm.memory import share_out
from kvmeld.engines.vllm.self_check import self_check
from kvmeld.events import RequestError
from kvmeld.settings import load_settings
from kvmeld.workers import build
from kvmeld_adapters.errors import InputError
from kvmeld_adapters.models import download_model, open_model
from kvmeld_kernels.paged import read_kv
from support import (
    CASES,
    GREEDY,
    ask_all,
    assert_close,
    check_together,
    engine_options,
    entry_for,
    make_service,
    model,
    noisy_twin,
    plain_answer,
    random_entry,
    run,
    start_vllm,
    user,
)


def check_cases_on(names, vllm_arguments, **options):
    """Run every case whose models are among `names`, and return the cases' names."""
    folders = {f"models/{name}" for name in names}
    cases = [
        case
        for case in CASES.values()
        if {case["receiver"], *(s["model"] for s in case.get("sharers", []))} <= folders
        and case.get("sharer", case["receiver"]) in folders
    ]
    layers = {model(name): range(model(name).shape.layers) for name in names}
    with closing(start_vllm(layers, vllm_arguments, step_tokens=64, **options)) as engine:
        check_together(make_service([entry_for(case) for case in cases], engine), cases)
    return {case["name"] for case in cases}


@pytest.mark.vllm
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="two ranks need two GPUs, or none")
def test_two_ranks_as_sharer_and_receiver(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    ran = check_cases_on(["qwen2", "qwen3"], {"tensor_parallel_size": 2})
    assert {"qwen2_to_qwen3_cap", "qwen3_to_qwen2_cap", "same_tokenizer_multi_turn"} <= ran


@pytest.mark.vllm
def test_compiled_with_async_scheduling(monkeypatch):
    def config_with_async_scheduling(*given):
        config = engine_config(*given)
        config.scheduler_config.async_scheduling = True  # vLLM turns it off on the CPU
        assert config.compilation_config.mode > 0
        return config

    engine_config = arguments.engine_config
    monkeypatch.setattr(arguments, "engine_config", config_with_async_scheduling)
    ran = check_cases_on(["qwen2", "qwen3"], {}, compile=True)
    assert {"qwen3_to_qwen2_eos", "same_tokenizer_answer_prefix"} <= ran


@pytest.mark.vllm
def test_speculation_changes_neither_drafts_nor_their_kv(tmp_path):
    sharer, receiver = model("qwen2"), model("qwen3")
    twin = open_model(download_model(str(noisy_twin("qwen2", tmp_path / "twin"))))
    entry = random_entry(tmp_path / "own", "draft_kv", sharer, receiver, paced_layers=[1])
    layers = {sharer: [], receiver: range(receiver.shape.layers)}
    with closing(start_vllm(layers, {}, {sharer: twin}, step_tokens=64)) as engine:
        service, body = make_service([entry], engine), GREEDY | {"model": "own"}
        texts = "river", "old bank " * 30, "key", "sea", "a", "b"
        bodies = [body | {"messages": user(t), "max_draft_tokens": 41 + len(t) % 5} for t in texts]
        replies = [*ask_all(service, bodies[:1]), *ask_all(service, bodies[1:])]
        for body, reply in zip(bodies, replies, strict=True):
            plain = plain_answer(service, body)
            assert (reply.done.draft_ids, reply.tokens) == (plain.draft, plain.tokens)
            assert_close(reply.first, plain.first)
        assert 15 < (work := replies[0].done.work["sharer"]).accepted < work.guessed
        stops = CASES["qwen2_to_qwen3_private_eos"]
        check_together(make_service([entry_for(stops)], engine), [stops])
        with pytest.raises(RequestError, match=r"min_p .* --no-speculation"):
            ask_all(service, [body | {"method": "sharer_only", "min_p": 0.1}])


@pytest.mark.vllm
def test_a_hook_that_is_bypassed_stops_start_up(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    monkeypatch.setattr(arguments, "WORKER_EXTENSION", "graphed_worker.DecodesWithoutTheHook")
    with pytest.raises(InputError, match="on vLLM: capture is skipped while decoding"):
        start_vllm({model("qwen3"): [0]}, {})


@pytest.mark.any_engine
@pytest.mark.parametrize(
    ("drop", "reason"),
    [
        (lambda job: {"resume": None}, "resumed KV does not take effect"),
        (lambda job: {"side": None}, "not read while prefilling"),
        (lambda job: {} if job.resume is None else {"side": None}, "not read while decoding"),
        (lambda job: {"capture": job.capture and job.capture._replace(rope=True)}, "RoPE"),
    ],
)
def test_the_self_check_notices_what_is_skipped(engine, drop, reason):
    with pytest.raises(ValueError, match=reason):
        run(self_check(lambda job: engine.run(replace(job, **drop(job))), model("qwen3"), [1]))


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({"pipeline_parallel_size": 2}, "pipeline_parallel_size would let tokens bypass"),
        ({"compilation_config": {"pass_config": {"fuse_attn_quant": True}}}, "fuse_attn_quant"),
        ({"kv-transfer-config": {}}, "sets kv_transfer_config itself"),
        ({"quantisation": "fp8"}, "unexpected keyword argument 'quantisation'"),
        ({"quantization": "no-such-method"}, "no-such-method"),
    ],
)
def test_arguments_that_cannot_work_are_refused(given, reason):
    with pytest.raises(InputError, match=reason):
        start_vllm({model("qwen3"): []}, given)


@pytest.mark.vllm
def test_another_version_is_refused_and_usage_reports_are_off(monkeypatch):
    for name in ("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK"):
        monkeypatch.delenv(name, raising=False)
    arguments.prepare(engine_options())
    assert os.environ["VLLM_NO_USAGE_STATS"] == os.environ["DO_NOT_TRACK"] == "1"
    monkeypatch.setattr("vllm.__version__", "0.36.0")
    with pytest.raises(InputError, match=r"0\.36\.0 may skip it"):
        arguments.prepare(engine_options())


def test_arguments_for_an_unknown_model_are_refused():
    with pytest.raises(InputError, match="has arguments for lab/typo"):
        run(VllmEngine.start({model("qwen3"): []}, engine_options(), {"lab/typo": {}}))


def test_alignment_with_sliding_windows_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "find_spec", lambda name: True)
    random_entry(tmp_path / "fuser", "c2c", model("gemma3"), model("qwen3"), alignment="first")
    settings = load_settings(None, adapter=str(tmp_path / "fuser"), engine="vllm")
    with pytest.raises(InputError, match="gemma3, which has sliding windows"):
        run(build.build_service(settings))


def test_choosing_the_engine(monkeypatch):
    monkeypatch.setattr(build, "find_spec", lambda name: True)
    assert [build.pick_engine(load_settings(None), gpu) for gpu in (True, False)] == [
        "vllm",
        "embedded",
    ]
    with pytest.raises(InputError, match="would be ignored"):
        build.pick_engine(load_settings(None, vllm={"lab/model": {}}), gpu=False)
    monkeypatch.setattr(build, "find_spec", lambda name: None)
    assert build.pick_engine(load_settings(None), gpu=True) == "embedded"
    with pytest.raises(InputError, match="not installed"):
        build.pick_engine(load_settings(None, engine="vllm"), gpu=True)


@pytest.mark.parametrize("given_bytes", [None, 2**30])
def test_one_budget_covers_every_rank(given_bytes):
    given = {model("llama"): {"tensor_parallel_size": 2}, model("qwen3"): {"device_ids": [1]}}
    options = EngineOptions(torch.device("cuda", 0), torch.float32, given_bytes)
    free = [40 * 2**30, 20 * 2**30]
    kept, allowances = share_out(
        given, options, {lm: model("qwen2") for lm in given}, free.__getitem__
    )
    assert [allowance.speculator for allowance in allowances.values()] == [None, model("qwen2")]
    used = [kept, 0]
    for lm, allowance in allowances.items():
        heads = max(lm.shape.heads // len(allowance.devices), 1)
        arena = allowance.arena_pages * 2 * heads * PAGE_SIZE * lm.shape.head_dim * 4
        assert arena * lm.shape.heads // heads > kept
        for device in allowance.devices:
            used[device] += allowance.cache_bytes + arena
    if given_bytes:
        assert 0.99 * given_bytes < sum(used) <= given_bytes
    else:  # the second GPU holds two ranks, and fills first
        assert used[0] < free[0] / 2 and 12 * 2**30 < used[1] < 14 * 2**30


def test_ranges_wait_in_order_and_reuse_holes():
    async def scenario():
        ranges = Ranges(10)
        first, second, third = [await ranges.allocate(count) for count in (3, 4, 2)]
        large, small, gone = (asyncio.create_task(ranges.allocate(count)) for count in (5, 1, 1))
        ranges.free(first)
        await asyncio.sleep(0.01)
        assert not large.done() and not small.done()  # the small one would fit, but is behind
        gone.cancel()
        ranges.free(second)
        assert (await large, await small) == (range(5), range(5, 6))
        assert ranges.held == [third, range(5), range(5, 6)]

    run(scenario())


@pytest.mark.parametrize(("heads", "ranks"), [(4, 1), (4, 2), (2, 4)])
def test_ranks_hold_their_own_heads(heads, ranks):
    own = max(heads // ranks, 1)
    shards = [Shard(torch.zeros(12, 2, own, PAGE_SIZE, 8), []) for _ in range(ranks)]
    arena, region = SharedArena(shards, heads, torch.device("cpu")), Region(3, [1, 4, 5], 7, 27)
    arena.write(region, kv := torch.randn(3, 2, 20, heads, 8))
    assert torch.equal(arena.read(region), kv)
    last_layer = read_kv(shards[-1].arena[2:], torch.tensor(region.slots(range(7, 27))))
    assert torch.equal(last_layer.transpose(1, 2), kv[2, :, :, -own:])
