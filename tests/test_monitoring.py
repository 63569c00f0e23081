"""The files under deploy/, against a real Prometheus, and traces, against a mock collector."""

import json
import shutil
import socket
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import httpx
import pytest
import torch
import yaml
from fastapi.testclient import TestClient
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from transformers import AutoModelForCausalLM

from kvmeld.api.app import create_app
from kvmeld.settings import load_settings
from kvmeld.workers.pool import Pool
from served import BODY, SMALL, eventually, post, serving
from support import GREEDY, ROOT, model, user

PROJECT = Path(__file__).parents[1]
DEPLOY = PROJECT / "deploy"
needs_prometheus = pytest.mark.skipif(not shutil.which("promtool"), reason="needs Prometheus")


@needs_prometheus
def test_the_alerts_fire_when_they_should():
    subprocess.run(
        ["promtool", "check", "config", DEPLOY / "prometheus/prometheus.yml"], check=True
    )
    subprocess.run(["promtool", "test", "rules", DEPLOY / "prometheus/alerts_test.yml"], check=True)


def test_compose_publishes_on_loopback_only():
    services = yaml.safe_load((PROJECT / "docker-compose.yml").read_text())["services"]
    assert {port.split(":")[0] for s in services.values() for port in s["ports"]} == {"127.0.0.1"}
    mounts = [v.split(":")[0] for service in services.values() for v in service["volumes"]]
    assert all((PROJECT / path).exists() for path in mounts if path.startswith("."))


def test_composes_prometheus_may_scrape_its_server():
    services = yaml.safe_load((PROJECT / "docker-compose.yml").read_text())["services"]
    (job,) = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())["scrape_configs"]
    (target,) = job["static_configs"][0]["targets"]
    allowed = services["kvmeld"]["environment"]["KVMELD_ALLOWED_HOST"]
    settings = load_settings(None, host="0.0.0.0", no_auth=True, allowed_host=allowed.split())
    client = TestClient(create_app(Pool(settings), settings))
    for host, status in (target, 200), ("127.0.0.1:8000", 200), ("other.test:8000", 403):
        assert client.get("/metrics", headers={"Host": host}).status_code == status


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    """Two models and no adapter. The sharer is deep enough for the receiver to speculate."""
    small, large, spans = model("qwen2"), tmp_path_factory.mktemp("large"), []
    config = type(small.config).from_pretrained(
        small.folder, intermediate_size=8 * small.config.hidden_size * 4
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(large)
    small.tokenizer.hf.save_pretrained(large)

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            sent = ExportTraceServiceRequest.FromString(
                self.rfile.read(int(self.headers["content-length"]))
            )
            spans.extend(sent.resource_spans[0].scope_spans[0].spans)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        flags = "--sharer", large, "--receiver", ROOT / "models/qwen2", *SMALL
        with serving(*flags, f"--otlp-endpoint=http://127.0.0.1:{collector.server_port}") as client:
            client.spans = spans
            yield client
        collector.shutdown()


ASKED = GREEDY | {"messages": user("river sea"), "max_draft_tokens": 8}


@needs_prometheus
def test_every_dashboard_query_has_data(watched, tmp_path):
    config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
    config["global"]["scrape_interval"], config["rule_files"] = "500ms", []
    config["scrape_configs"][0]["static_configs"] = [
        {"targets": [watched.url.removeprefix("http://")]}
    ]
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    panels = json.loads((DEPLOY / "grafana/kvmeld.json").read_text())["panels"]
    empty = [target["expr"] for panel in panels for target in panel["targets"]]

    def has_data(query):
        for variable, value in {"$__rate_interval": "1m", "$model": ".*", "$method": ".*"}.items():
            query = query.replace(variable, value)
        found = httpx.get(
            f"http://{address}/api/v1/query", params={"query": query}, trust_env=False
        )
        return any(
            series["value"][1] != "NaN"
            for series in found.raise_for_status().json()["data"]["result"]
        )

    def all_have_data():
        post(watched, ASKED)
        watched.post("/v1/collaborate", json=BODY)
        with suppress(httpx.HTTPError):  # while Prometheus starts
            empty[:] = [query for query in empty if not has_data(query)]
        return not empty

    command = ["prometheus", "--config.file=prometheus.yml", f"--web.listen-address={address}"]
    with subprocess.Popen([*command, "--storage.tsdb.path=data"], cwd=tmp_path) as prometheus:
        try:
            eventually(all_have_data)
        finally:
            print(empty)
            prometheus.kill()


def test_each_stage_is_a_span_in_the_callers_trace(watched):
    trace = "ab" * 16
    watched.post(
        "/v1/collaborate", json=ASKED, headers={"traceparent": f"00-{trace}-{'cd' * 8}-01"}
    )

    def spans():
        return {span.name: span for span in watched.spans if span.trace_id.hex() == trace}

    eventually(lambda: "collaborate" in spans())
    request = spans()["collaborate"]
    stages = [spans()[name] for name in ("sharer_prefill", "draft", "receiver_prefill", "decode")]
    assert {stage.parent_span_id for stage in stages} == {request.span_id}
    assert sorted(stages, key=lambda stage: stage.start_time_unix_nano) == stages
    assert "river" not in str(request)
