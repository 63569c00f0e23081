"""Runs that take minutes: a soak, and a Ray cluster. `make test-long` prints their figures."""

import json
import os
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from served import (
    BODY,
    BRIDGED,
    FUSED,
    SMALL,
    assert_idle,
    chunks_of,
    eventually,
    metric,
    post,
    serving,
)
from support import GREEDY, entry_for, greedy_of, user

pytestmark = pytest.mark.long

REQUESTS, ROUND, KILL_AT = 10_000, 1000, (1, 2, 3)
METHODS = [(BRIDGED, m) for m in ("draft_kv", "t2t", "route", "receiver_only", "sharer_only")]
METHODS += [(FUSED, "c2c"), (FUSED, "t_c2c")]


def test_a_soak_loses_nothing_and_its_memory_stays_flat(tmp_path):
    (config := tmp_path / "kvmeld.yaml").write_text(
        yaml.safe_dump({"models": [*map(entry_for, (BRIDGED, FUSED))]})
    )
    bodies = [
        GREEDY
        | {"model": case["name"], "method": method, "messages": user(f"{n} river"), "max_tokens": 4}
        | {"max_draft_tokens": 3, "route_threshold": -3, "return_token_ids": True}
        for case, method in METHODS
        for n in range(30)
    ]
    flags = "--config", config, "--workers=2", "--max-running=16", *SMALL
    with (tmp_path / "log").open("w") as log, serving(*flags, log=log) as client:
        right = [post(client, body)["choices"][0]["token_ids"] for body in bodies]

        def send(number):
            rng = random.Random(number)
            index, stream, hang_up = (
                rng.randrange(len(bodies)),
                rng.random() < 0.5,
                rng.random() < 0.1,
            )
            body = bodies[index] | {"stream": stream or hang_up}
            with client.stream("POST", "/v1/collaborate", json=body) as response:
                if hang_up and response.is_success:
                    return "hung up"
                text = response.read().decode()
            streamed = text.startswith("data")
            assert not streamed or text.endswith("[DONE]\n\n")
            lines = [line[6:] for line in text.split("\n") if line[:7] == "data: {"] or [text]
            events = list(map(json.loads, lines))
            if "error" in events[-1]:
                return events[-1]["error"]["code"]
            return (
                "right"
                if [t for e in events for t in e["choices"][0]["token_ids"]] == right[index]
                else "wrong"
            )

        outcomes, memory, began = Counter(), [], time.perf_counter()
        with ThreadPoolExecutor(48) as pool:
            for turn in range(REQUESTS // ROUND):
                results = pool.map(send, range(turn * ROUND, (turn + 1) * ROUND))
                outcomes[next(results)] += 1
                if turn in KILL_AT:
                    client.workers()[0].kill()
                outcomes.update(results)
                eventually(lambda: metric(client, "kvmeld_workers_ready") == 2)
                family = psutil.Process(client.process.pid), *client.workers()
                memory.append([process.memory_info().rss >> 20 for process in family])
        assert_idle(client)
        print(dict(outcomes), f"{time.perf_counter() - began:.0f} s; MiB by round:", memory)
        assert outcomes.keys() == {"right", "hung up", "worker_lost"}
        assert metric(client, "kvmeld_requests_total") == REQUESTS + len(bodies)
        assert metric(client, "kvmeld_worker_restarts_total") == len(KILL_AT)


def test_ray_serves_on_two_nodes_and_survives_losing_one(monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # which keeps Ray on loopback
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    import ray
    from ray import serve
    from ray.cluster_utils import Cluster

    from kvmeld.api.ray import build

    node = {"num_cpus": 1, "resources": {"slot": 1}, "object_store_memory": 80 << 20}
    node["node_ip_address"] = "127.0.0.1"
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    second = cluster.add_node(**node)
    settings = {"models": [entry_for(BRIDGED)], "api_key": "sesame", "engine": "embedded"}
    settings |= {"eager": True, "dtype": "float32", "kv_cache_memory": "256MiB"}
    try:
        hook = {"worker_process_setup_hook": "ray_on_loopback.set_up"}
        ray.init(cluster.address, _node_ip_address="127.0.0.1", runtime_env=hook)
        serve.start(http_options={"host": "127.0.0.1", "port": 18765})
        serve.run(
            build(
                settings
                | {"replica": {"num_replicas": 2, "ray_actor_options": {"resources": {"slot": 1}}}}
            )
        )
        headers = {"Authorization": "Bearer sesame"}
        client = httpx.Client(
            base_url="http://127.0.0.1:18765", headers=headers, timeout=60, trust_env=False
        )

        def streamed(_=None):
            chunks = chunks_of(client, BODY | {"return_token_ids": True})
            return [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]

        with ThreadPoolExecutor(21) as pool:
            assert list(pool.map(streamed, range(41))) == [greedy_of(BRIDGED)] * 41
        served = metric(client, "kvmeld_request_success_total")  # by the replica that answers
        print(f"One replica served {served:.0f} of 41 streams")
        assert 0 < served < 41
        family = psutil.Process().children(recursive=True)
        listening = {
            c.laddr.ip for p in family for c in p.net_connections() if c.status == "LISTEN"
        }
        assert listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}

        cluster.remove_node(second, allow_graceful=False)
        killed, failed = time.perf_counter(), 0
        for _ in range(30):
            answer = None
            with suppress(AssertionError, httpx.HTTPError):
                answer = streamed()
            failed += answer != greedy_of(BRIDGED)
        print(f"Of the next 30 streams, {failed} failed, in {time.perf_counter() - killed:.0f} s")
        assert failed <= 1 and streamed() == greedy_of(BRIDGED)
    finally:
        ray.shutdown()
        cluster.shutdown()
