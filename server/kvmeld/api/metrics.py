"""What /metrics reports. Where vLLM has the same measure, the name is vLLM's under our prefix."""

from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from kvmeld.events import Done
from kvmeld.workers.pool import Pool

_BUCKETS = [round(step * 10**power, 6) for power in range(-4, 3) for step in (1, 2.5, 5)]
_WORK = {  # by the fields of `Work`
    "prompt": ("prompt_tokens", "Prompt tokens, cached or not."),
    "cached": ("prefix_cache_hits", "Prompt tokens found in the prefix cache."),
    "generated": ("generation_tokens", "Tokens written, in drafts and answers."),
    "guessed": ("spec_decode_num_draft_tokens", "Tokens that a speculator guessed."),
    "accepted": ("spec_decode_num_accepted_tokens", "Guesses that were right."),
}


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._current: list[Metric] = []
        registry.register(self)

        def seconds(name: str, meaning: str, *more: str) -> Histogram:
            labels = ["model", "method", *more]
            return Histogram(
                f"kvmeld_{name}_seconds", meaning, labels, registry=registry, buckets=_BUCKETS
            )

        def counter(name: str, meaning: str, *more: str) -> Counter:
            return Counter(f"kvmeld_{name}", meaning, ["model", "method", *more], registry=registry)

        self._stages = seconds("stage", "Time in each stage that a request ran.", "stage")
        self.first_token = seconds(
            "time_to_first_token", "From arrival to the answer's first token."
        )
        self.between_tokens = seconds("inter_token_latency", "Between an answer's tokens.")
        self._total = seconds("e2e_request_latency", "From arrival to the end of the answer.")
        self._queue = seconds("request_queue_time", "Waiting for a turn or for KV memory.")
        self.ended = counter("requests", "Requests that have ended, in any way.")
        self._answered = counter("request_success", "Requests answered in full.", "finished_reason")
        self.errors = counter(
            "request_errors", "Requests refused, failed or cancelled.", "status", "code"
        )
        self._work = {field: counter(*about, "role") for field, about in _WORK.items()}
        self._queries = counter("prefix_cache_queries", "Prompt tokens looked for there.", "role")

    def record(self, labels: tuple[str, str], done: Done, finish: str, seconds: float) -> None:
        self._answered.labels(*labels, finish).inc()
        self._total.labels(*labels).observe(seconds)
        self._queue.labels(*labels).observe(done.seconds["queue"])
        for stage, spent in done.seconds.items():
            if spent:
                self._stages.labels(*labels, stage).observe(spent)
        for role, work in done.work.items():
            self._queries.labels(*labels, role).inc(work.prompt)
            for field, counter in self._work.items():
                counter.labels(*labels, role).inc(getattr(work, field))

    def collect(self) -> Iterable[Metric]:
        return self._current

    async def render(self, pool: Pool) -> bytes:
        running, waiting, usage = zip(*await pool.loads(), strict=True)
        gauges = {
            "requests_running": ("Running requests. Each counts as its n.", sum(running)),
            "requests_waiting": ("Queued requests. Each counts as its n.", sum(waiting)),
            "kv_cache_usage_ratio": ("Share in use of the fullest KV pool.", max(usage)),
            "workers": ("Workers wanted.", len(pool.workers)),
            "workers_ready": (
                "Workers that can serve.",
                sum(bool(w.channel) for w in pool.workers),
            ),
        }
        restarts = CounterMetricFamily("kvmeld_worker_restarts", "Restarts.", labels=["worker"])
        for worker in pool.workers:
            restarts.add_metric([str(worker.index)], pool.restarts[worker.index])
        self._current = [GaugeMetricFamily(f"kvmeld_{k}", *v) for k, v in gauges.items()]
        self._current.append(restarts)
        return generate_latest(self._registry)
