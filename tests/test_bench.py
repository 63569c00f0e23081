"""`kvmeld bench` times the work that it says it does. No test here judges a speed."""

import json

import pytest
import torch

from kvmeld.bench import limit, shapes
from kvmeld.bench.senders import Timing
from kvmeld.bench.timing import figures
from kvmeld.bench.workloads import Requests, Sizes
from kvmeld.methods.pair import Pair
from kvmeld_adapters.errors import InputError
from kvmeld_adapters.models import download_model, open_model
from support import kvmeld, model

TINY = ["--sharer=random:tiny", "--receiver=random:tiny", "--eager", "--dtype=float32"]


@pytest.fixture(autouse=True)
def small_matrices(monkeypatch):
    monkeypatch.setattr(limit, "_WIDTH", 512)


def test_the_suite_times_the_same_work_on_both_sides(tmp_path):
    options = ["--method=draft_kv", "--method=t2t", "--concurrency=1", "--concurrency=3"]
    options += ["--requests=2", "--max-draft-tokens=5", "--max-tokens=7", "--beside=plain"]
    files = ["--json", tmp_path / "bench.json", "--plot", tmp_path / "bench.svg"]
    output = kvmeld("bench", *TINY, *options, *files).stdout
    rows = json.loads((tmp_path / "bench.json").read_text())
    assert [row["kvmeld"]["requests"] for row in rows] == [2, 3, 2, 3]
    for row in rows:
        for side in row["kvmeld"], (plain := row["beside"]["plain"]):
            assert side["draft_tokens"] == 5
            assert side["tokens_per_second"] == pytest.approx(7 * side["requests_per_second"])
        assert f"speed-up {plain['speedup']:.2f} x" in output
    assert "t2t, 164 in, 7 out, 3 at once" in (tmp_path / "bench.svg").read_text()


def test_every_probe_gives_a_figure():
    output = kvmeld("bench", *TINY, "--probes", "--method=draft_kv", "--prompt-tokens=2048").stdout
    for words in (
        "to 2048 tokens",
        "side memory",
        "history of 1024",
        "p99 gap",
        "adds to a request",
    ):
        assert words in output


@pytest.mark.parametrize(
    ("option", "reason"),
    [
        ("--sharer=random:huge", "no shape huge"),
        ("--plot=out.txt", "must end in"),
        ("--json=no/such/out.json", "no folder"),
        ("--method=nonsense", "not nonsense"),
    ],
)
def test_mistakes_are_refused_before_any_timing(option, reason):
    with pytest.raises(InputError, match=reason):
        kvmeld("bench", *TINY, option)


def test_figures():
    timings = [Timing(0, [1, 2, 4], 5, 8, {"draft": 1}), Timing(1, [4, 6], 8, 2, {"draft": 3})]
    found = figures(timings, seconds=10)
    assert [found[name]["p50"] for name in ("first_token", "between_tokens", "total")] == [2, 2, 6]
    assert (found["tokens_per_second"], found["stages"]) == (0.5, {"draft": 2})


def test_the_limit_streams_the_weights_once_a_step_for_any_number_of_requests(tmp_path):
    lm = open_model(download_model(shapes.resolve("random:tiny", tmp_path)))

    def least(machine, requests):
        pair, sizes = Pair("pair", lm, [lm]), Sizes(1, 101, 0)
        return limit.least_seconds(machine, pair, torch.float32, "receiver_only", sizes, requests)

    slow_memory, slow_arithmetic = limit.Machine(1, 1e30), limit.Machine(1e30, 1)
    kv_bytes = 100 * 51.5 * lm.kv_bytes(torch.float32)
    weights = least(slow_memory, 1) - kv_bytes
    assert weights == pytest.approx(100 * lm.weight_bytes(torch.float32), rel=0.01)
    assert least(slow_memory, 2) == pytest.approx(weights + 2 * kv_bytes)
    assert least(slow_arithmetic, 2) == pytest.approx(2 * least(slow_arithmetic, 1))


def test_requests_have_their_size_and_share_no_text():
    tokenizer = model("qwen3").tokenizer
    make = Requests(tokenizer).make
    first, second = (make(Sizes(300, 1, 1))["messages"] for _ in range(2))
    assert 300 <= len(tokenizer.render(first).ids) <= 316
    assert first[0]["content"].split()[0] != second[0]["content"].split()[0]
