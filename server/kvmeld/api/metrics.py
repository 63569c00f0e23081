"""What /metrics reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from kvmeld.events import Done, Load

_BUCKETS = [round(step * 10**power, 6) for power in range(-4, 3) for step in (1, 2.5, 5)]


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        labels = ["model", "method"]
        self._stages = Histogram(
            "kvmeld_stage_seconds",
            "Time that a request spent in each stage that it ran.",
            [*labels, "stage"],
            buckets=_BUCKETS,
            registry=registry,
        )
        self._answered = Counter(
            "kvmeld_request_success",
            "Requests answered in full.",
            [*labels, "finished_reason"],
            registry=registry,
        )
        self._gauges = [  # in the order of `Load`
            Gauge(f"kvmeld_{name}", meaning, registry=registry)
            for name, meaning in (
                ("requests_running", "Requests being worked on."),
                ("requests_waiting", "Requests waiting for a turn."),
                ("kv_cache_usage_ratio", "Share in use of the fullest KV pool."),
            )
        ]

    def record(self, model: str, done: Done) -> None:
        self._answered.labels(model, done.method, done.finish_reason).inc()
        for stage, seconds in done.seconds.items():
            if seconds:
                self._stages.labels(model, done.method, stage).observe(seconds)

    def render(self, load: Load) -> bytes:
        for gauge, value in zip(self._gauges, load, strict=True):
            gauge.set(value)
        return generate_latest(self._registry)
