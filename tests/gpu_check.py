"""`make gpu-check`: the CUDA path's tests, then its speed targets, and one table.

The tests run side by side. The benchmarks follow one at a time, in this process and without HTTP.
"""

import argparse
import asyncio
import gc
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

import torch

from kvmeld.bench import shapes
from kvmeld.bench.plain import Plain
from kvmeld.bench.senders import in_process, to_plain
from kvmeld.bench.timing import at_once, take_turns
from kvmeld.bench.workloads import Requests, Sizes, random_bridge, random_fuser
from kvmeld.methods.pair import load_pairs
from kvmeld.settings import load_settings
from kvmeld.workers.build import engine_options, start_service

PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
TEST_SECONDS, ALL_SECONDS = 210, 480
KERNELS = ["tests/test_kernels.py", "-k", "attention or precision or write or unrotate"]
TESTS = {
    "Kernels": KERNELS,
    "Conformance, CUDA graphs off": ["tests/test_conformance.py"],
    "Conformance, CUDA graphs on": ["tests/test_embedded.py::test_compiled"],
    "Speculation and windows, CUDA graphs on": [
        *("tests/test_embedded.py", "-k", "sliding_windows or (speculation and compiled)")
    ],
    "Training a bridge": [
        "tests/test_training_bridges.py::test_a_bridge_learns_and_serves_what_was_trained"
    ],
    "Training a fuser": [
        "tests/test_training_fusers.py::test_a_fuser_learns_and_serves_what_was_trained"
    ],
}


class Row(NamedTuple):
    name: str
    found: str
    passed: bool | None  # None: not judged
    target: str = ""


def judged(name, value, unit, most=None, least=None):
    passed = value >= least if most is None else value <= most
    target = f">= {least} {unit}" if most is None else f"<= {most} {unit}"
    return Row(name, f"{value:.3g} {unit}", passed if torch.cuda.is_available() else None, target)


def run_tests(name, command, folder, **variables):
    command = [*command, "--basetemp", tempfile.mkdtemp(dir=folder)]
    environment = os.environ | {"OMP_NUM_THREADS": "2" if torch.cuda.is_available() else "1"}
    try:
        result = subprocess.run(
            command,
            env=environment | variables,
            capture_output=True,
            text=True,
            timeout=TEST_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return Row(name, f"over {TEST_SECONDS} s", False)
    if result.returncode:
        print(f"--- {name}\n{result.stdout[-3000:]}{result.stderr[-1000:]}", flush=True)
    last = "\n".join(result.stdout.splitlines()[-4:])
    return Row(
        name,
        ", ".join(re.findall(r"\d+ (?:passed|failed|skipped|error)", last)),
        result.returncode == 0,
    )


def sanitize(folder):
    name = "compute-sanitizer on the kernels"
    if not torch.cuda.is_available():
        return Row(name, "needs a GPU", None)
    if not (tool := shutil.which("compute-sanitizer")):
        return Row(name, "not on the PATH", False)
    command = [tool, "--error-exitcode=1", *PYTEST, *KERNELS]
    return run_tests(name, command, folder, PYTORCH_NO_CUDA_MEMORY_CACHING="1")


@asynccontextmanager
async def timed(adapter, sizes, requests):
    """Yields the service, a maker of requests, and figures for kvmeld and plain taking turns."""
    cuda = torch.cuda.is_available()
    settings = load_settings(
        None,
        adapter=adapter,
        engine="embedded",
        eager=not cuda,
        kv_cache_memory="16GiB" if cuda else "1GiB",
    )
    options = engine_options(settings)
    (pair,) = load_pairs(settings.models, options.device, options.dtype)
    service = await start_service(settings, options, [pair])  # with no speculator
    senders = in_process(service), to_plain(Plain(pair, options.device, options.dtype))
    make = Requests(pair.receiver.tokenizer).make
    await take_turns(senders, [make(sizes._replace(max_draft_tokens=8))])
    ours, plain = await take_turns(senders, [make(sizes) for _ in range(requests)])
    print(f"{pair.sharer.name}, {sizes}\nkvmeld: {ours}\nplain: {plain}", flush=True)
    yield service, make, ours, plain["total"]["p50"] / ours["total"]["p50"]


async def small_c2c(adapter):
    async with timed(adapter, Sizes(170, 16, 1), 9) as (_, _, ours, speedup):
        return [
            judged("C2C 0.5B -> 0.6B: fusion", 1000 * ours["stages"]["transfer"], "ms", most=2),
            judged("  first token", 1000 * ours["first_token"]["p50"], "ms", most=15),
            judged("  total", speedup, "x plain", least=8),
        ]


async def large_c2c(adapter):
    async with timed(adapter, Sizes(1024, 32, 1), 5) as (*_, speedup):
        return [judged("C2C 4B -> 0.6B: total", speedup, "x plain", least=8)]


async def draft_kv(adapter):
    sizes = Sizes(170, 16, 368)
    async with timed(adapter, sizes, 1) as (service, make, ours, _):
        (pair,) = service.pairs.values()
        sharer, capturing = service.engine.runners[pair.sharer].model, []
        capture = sharer.capture

        def timed_capture(sequence):
            start, kv = time.perf_counter(), capture(sequence)
            kv[..., :1].cpu()  # waits for the device
            capturing.append(time.perf_counter() - start)
            return kv

        sharer.capture = timed_capture
        stages = (await in_process(service)(make(sizes))).stages
        sharer.capture = capture
        last_step = stages["draft"] / sizes.max_draft_tokens  # which gives the last token its KV
        share = (capturing[0] + last_step + stages["transfer"]) / stages["total"]
        many = await at_once(in_process(service), [make(sizes) for _ in range(64)], 64)
        drafted = min(ours["draft_tokens"], many["draft_tokens"])
        return [
            judged("Draft-KV 8B -> 0.5B: total", ours["total"]["p50"], "s", most=2.5),
            judged("  capture and projection", 100 * share, "%", most=1),
            judged("  64 at once", many["requests_per_second"], "requests/s", least=12),
            judged("  their drafts' mean length", drafted, "tokens", least=360),
        ]


WORKLOADS = [
    (small_c2c, random_fuser, "qwen2.5-0.5b", "qwen3-0.6b"),
    (large_c2c, random_fuser, "qwen3-4b", "qwen3-0.6b"),
    (draft_kv, random_bridge, "qwen3-8b", "qwen2.5-0.5b"),
]


def write_adapters(folder):
    adapters = []
    for work, make, *names in WORKLOADS:
        names = names if torch.cuda.is_available() else ["tiny", "tiny"]
        models = [shapes.resolve(shapes.PREFIX + name, folder) for name in names]
        adapters.append(make(folder / work.__name__, *models))
    return adapters


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with tiny shapes")
    if parser.parse_args().rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU. To try this on the CPU: make gpu-check ARGS=--rehearse")
    os.environ["HF_HUB_OFFLINE"] = os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as scratch:
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            writing = pool.submit(write_adapters, Path(scratch))
            tests = [pool.submit(run_tests, n, [*PYTEST, *a], scratch) for n, a in TESTS.items()]
            rows = [test.result() for test in (*tests, pool.submit(sanitize, scratch))]
        for index, (work, *_) in enumerate(WORKLOADS):
            try:
                rows += asyncio.run(work(writing.result()[index]))
            except Exception as error:  # the table still shows the rest
                traceback.print_exc()
                rows.append(Row(work.__name__, type(error).__name__, False))
            gc.collect()
            torch.cuda.empty_cache()
    rows.append(judged("This check", time.perf_counter() - start, "s", most=ALL_SECONDS))
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "Tiny shapes on the CPU"
    print(f"\n{device}, torch {torch.__version__}")
    for name, found, passed, target in rows:
        verdict = {True: "ok", False: "FAILED", None: "not judged"}[passed]
        print(f"{name:42}{found:>28}{target:>20}  {verdict}")
    sys.exit(any(row.passed is False for row in rows))


if __name__ == "__main__":
    main()
