"""Each kernel against attention written out by hand. Without a GPU, Triton interprets."""

import os
import subprocess
import sys
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kvmeld.engines.embedded.compiled import compile_layers
from kvmeld.engines.embedded.graphs import GraphedSteps, Size
from kvmeld_kernels import aot, linear, paged, paged_inductor
from kvmeld_kernels.rope import unrotate
from support import (
    CASES,
    DEVICE,
    ask_all,
    assert_close,
    assert_logits,
    body_for,
    check_case,
    entry_for,
    greedy_of,
    make_service,
    model,
)

pytest.importorskip("triton")
from kvmeld_kernels import paged_triton

IDLE_KERNELS = SimpleNamespace(
    write_kv=lambda *_: None,
    paged_attention=lambda q, *_: q,
    add_side_attention=lambda out, *_: out,
)

# (query heads, KV heads, head size, page size)
SHAPES = [(9, 3, 64, 16), (2, 2, 32, 1), (14, 2, 80, 5)]


def problem(shape, rows, window=None, side=False, dtype=torch.float32):
    """`rows` are (queries, cached entries). Slots that no row owns hold NaN."""
    heads, kv_heads, dim, page_size = shape
    torch.manual_seed(0)
    width = max(-(-length // page_size) for _, length in rows)
    table = torch.randperm(len(rows) * width).view(len(rows), width)
    cache = torch.full((table.numel(), 2, kv_heads, page_size, dim), torch.nan, dtype=dtype)
    q = torch.randn(sum(count for count, _ in rows), heads + 1, dim).to(dtype)[:, 1:]  # strided
    first, last, stored = [], [], []
    for pages, (count, length) in zip(table, rows, strict=True):
        kv = torch.randn(length, 2, kv_heads, dim).to(dtype)
        for entry in range(length):
            cache[pages[entry // page_size], :, :, entry % page_size] = kv[entry]
        for end in [length] * count if side else range(length - count + 1, length + 1):
            first.append(max(0, end - window) if window else 0)
            last.append(end)
            stored.append(kv[first[-1] : end].float().repeat_interleave(heads // kv_heads, dim=2))

    def expected(queries, scale):
        outputs = []
        for query, kv in zip(queries.float().cpu(), stored, strict=True):
            weights = (torch.einsum("hd,nhd->hn", query, kv[:, 0]) * scale).softmax(-1)
            outputs.append(torch.einsum("hn,nhd->hd", weights, kv[:, 1]))
        return torch.stack(outputs)

    counts = [count for count, _ in rows]
    vectors = (torch.tensor(v, device=DEVICE) for v in ([0, *accumulate(counts)], first, last))
    reads = paged.Reads(table.to(DEVICE), *vectors, page_size, max(counts))
    return q.to(DEVICE), cache.to(DEVICE), reads, expected


def random_rope(tokens, dim, scale=1.0):
    angles = (torch.rand(1, tokens, dim // 2, device=DEVICE) * 6).repeat(1, 1, 2)
    return angles.cos() * scale, angles.sin() * scale


def test_unrotate_inverts_transformers_rope():
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    x, rope = torch.randn(1, 3, 5, 32, device=DEVICE), random_rope(5, 32, scale=1.3)
    rotated, _ = apply_rotary_pos_emb(x, x, *rope)
    assert_close(unrotate(rotated[0].transpose(0, 1), rope), x[0].transpose(0, 1), 1e-5)


@pytest.mark.parametrize("kernels", [paged, paged_triton])
@pytest.mark.parametrize("window", [None, 20])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("rows", [[(1, 150), (1, 1), (1, 17)], [(23, 90), (1, 7), (30, 30)]])
def test_paged_attention(kernels, shape, rows, window):
    q, cache, reads, expected = problem(shape, rows, window)
    assert_close(kernels.paged_attention(q, cache, reads, 0.2), expected(q, 0.2), 1e-5)


@pytest.mark.parametrize("kernels", [paged, paged_triton])
def test_half_precision(kernels):
    q, cache, reads, expected = problem(SHAPES[0], [(9, 70), (1, 3)], dtype=torch.float16)
    assert_close(kernels.paged_attention(q, cache, reads, 0.2).float(), expected(q, 0.2), 4e-3)


@pytest.mark.parametrize("kernels", [paged, paged_triton])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("rows", [[(1, 70), (1, 0)], [(11, 9), (4, 0), (1, 70)]])
def test_side_attention(kernels, shape, rows):
    q, cache, reads, expected = problem(shape, rows, side=True)
    out, rope = torch.randn(q.shape, device=DEVICE), random_rope(len(q), shape[2], scale=1.1)
    result = kernels.add_side_attention(out.clone(), q, rope, cache, reads)
    assert_close(result - out, expected(unrotate(q, rope), shape[2] ** -0.5), 1e-5)
    assert torch.equal(result[reads.last == 0], out[reads.last == 0])


@pytest.mark.skipif(DEVICE.type != "cpu", reason="Inductor's form is for the CPU")
@pytest.mark.parametrize("window", [None, 20])
@pytest.mark.parametrize("shape", SHAPES)
def test_inductor_form(shape, window):
    q, cache, reads, expected = problem(shape, [(1, 150), (1, 0), (1, 17)], window, side=True)
    items = paged_inductor.list_items(reads)
    assert_close(paged_inductor.paged_attention(q, cache, items, 0.2), expected(q, 0.2), 1e-5)


@pytest.mark.parametrize("kernels", [paged, paged_triton])
@pytest.mark.parametrize("shape", SHAPES)
def test_write_then_read(kernels, shape):
    _, heads, dim, page_size = shape
    cache = torch.zeros(12, 2, heads, page_size, dim, device=DEVICE)
    slots = torch.randperm(12 * page_size, device=DEVICE)[:7]
    k, v = torch.randn(7, 2, heads, dim, device=DEVICE).unbind(1)
    kernels.write_kv(cache, slots, k, v)
    assert torch.equal(paged.read_kv(cache, slots), torch.stack([k, v]).transpose(1, 2))
    assert cache.count_nonzero() == 2 * k.numel()


def test_the_cuda_compiler_takes_any_size(monkeypatch):
    """Without a GPU, Inductor writes C++ for the same graphs."""
    monkeypatch.setattr(aot, "_for_cpu", aot._for_cuda)
    monkeypatch.setattr(linear, "can_prepack", lambda weight: False)
    case = CASES["qwen3_to_qwen2_cap"]
    service = make_service([entry_for(case)])
    paged_model = service.engine.runners[model("qwen3")].model
    paged_model.layers = compile_layers(paged_model.decoder)
    check_case(case, *ask_all(service, [body_for(case)]))


def test_kernels_compile_for_hopper():
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_for_hopper.py")
    result = subprocess.run(
        [sys.executable, script], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("sm_90") == 15


def without_host_reads(step):
    """A CUDA graph can record neither a read of a tensor's value nor a copy from the host."""

    class Forbid(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert func.__name__.split(".")[0] not in {
                "_local_scalar_dense",
                "nonzero",
                "lift_fresh",
            }
            return func(*args, **kwargs or {})

    with Forbid():
        step()
    return step


def test_the_guard_notices_a_host_read():
    with pytest.raises(AssertionError):
        without_host_reads(lambda: bool(torch.ones(2).sum() > 1))


@pytest.mark.skipif(DEVICE.type != "cpu", reason="a GPU runs this path in every test")
def test_cuda_path_rehearsed_on_the_cpu():
    """Triton's kernels and the graphs' fixed, padded buffers. Only the recording is left out."""
    cases = [CASES["qwen3_to_qwen2_pad_stop"], CASES["same_tokenizer_shallower_sharer"]]
    cases += [cases[0] | {"method": "receiver_only"}]
    service = make_service([entry_for(case) for case in cases[:2]])
    for runner in service.engine.runners.values():
        runner.model.kernels = IDLE_KERNELS  # the interpreter itself reads on the host
        runner.scheduler.step_tokens = 40
        runner.forward = GraphedSteps(runner.model, 3, 40, 8, record=without_host_reads)
        runner.model.kernels = paged_triton
        runner.model.pool.fill_(torch.nan)
        del runner.forward.steps[Size(1, 1)]  # so that single rows are padded
    bodies = [body_for(case) | {"max_tokens": 3, "method": case.get("method")} for case in cases]
    *helped, alone = ask_all(service, bodies)
    for case, reply in zip(cases, helped, strict=False):
        assert_logits(reply.first, case["logits"])
        assert (reply.tokens, reply.done.draft_ids) == (
            greedy_of(case)[:3],
            case.get("draft_ids", []),
        )
    assert alone.tokens == cases[0]["receiver_only_greedy"][:3]
