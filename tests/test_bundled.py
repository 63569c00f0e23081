"""The bundled bridge, served over HTTP on its real models."""

import json
from pathlib import Path

import httpx
import pytest
from typer.testing import CliRunner

from kvmeld.bench.local_server import local_server
from kvmeld.cli.main import app
from kvmeld_adapters.references import DEFAULT_ADAPTER
from support import ROOT, user

FACTS = [
    ("The parcel is in locker nine.", "Where is the parcel?", "nine"),
    ("The meeting is on Thursday.", "When is the meeting?", "thursday"),
    ("Maria's car is purple.", "What colour is Maria's car?", "purple"),
    ("The spare key is under the flowerpot.", "Where is the spare key?", "flowerpot"),
    ("Our dog is called Biscuit.", "What is our dog called?", "biscuit"),
    (
        "The train leaves from platform twelve.",
        "Which platform does the train leave from?",
        "twelve",
    ),
    ("The conference will be held in Lisbon.", "Where will the conference be held?", "lisbon"),
    ("The soup of the day is pumpkin.", "What is the soup of the day?", "pumpkin"),
    ("The report was written by Henrik.", "Who wrote the report?", "henrik"),
    ("The door code is 472.", "What is the door code?", "472"),
]


def test_it_is_under_ten_megabytes():
    assert 0 < sum(path.stat().st_size for path in Path(DEFAULT_ADAPTER).iterdir()) < 10**7


@pytest.mark.real_models
@pytest.mark.any_engine
def test_a_private_fact_reaches_the_answer(engine_name):
    def recalled(method):
        count = 0
        for fact, question, word in FACTS:
            body = {"model": "smollm2", "method": method, "max_tokens": 48}
            body |= {"messages": user(question), "sharer_messages": user(f"{fact} {question}")}
            answer = client.post("/v1/collaborate", json=body).json()
            count += word in answer["choices"][0]["message"]["content"].lower()
        return count

    flags = ["--engine", engine_name, *(["--eager"] if engine_name == "vllm" else [])]
    with (
        local_server(*flags) as server,
        httpx.Client(base_url=server.url, timeout=600, trust_env=False) as client,
    ):
        assert recalled("draft_kv") >= 8
        assert recalled("receiver_only") == 0


def test_bench_times_the_same_work_on_both_sides(tmp_path):
    arguments = ["bench", ROOT / "draft_kv/qwen2_to_qwen3", "--json", tmp_path / "bench.json"]
    arguments += ["--sharer", ROOT / "models/qwen2", "--receiver", ROOT / "models/qwen3"]
    arguments += ["--requests=1", "--max-draft-tokens=5", "--dtype=float32"]
    output = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout
    (result,) = json.loads((tmp_path / "bench.json").read_text())
    assert result["kvmeld"]["draft_tokens"] == result["plain"]["draft_tokens"] == 5
    assert f"{result['plain']['total'] / result['kvmeld']['total']:.2f} x" in output
