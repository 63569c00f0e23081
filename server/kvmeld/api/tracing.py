"""OpenTelemetry spans: one for a request, with one inside it for each stage."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from kvmeld.events import Span
from kvmeld_adapters.errors import InputError


@cache
def tracer(endpoint: str) -> Any:
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError as error:
        raise InputError("--otlp-endpoint needs kvmeld's `tracing` extra") from error
    provider = TracerProvider(resource=Resource.create({"service.name": "kvmeld"}))
    url = f"{endpoint.rstrip('/').removesuffix('/v1/traces')}/v1/traces"
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url)))
    return provider.get_tracer("kvmeld")


def export(
    endpoint: str,
    headers: Mapping[str, str],
    fields: Mapping[str, Any],
    start: float,
    end: float,
    stages: Sequence[Span],
) -> None:
    """Continue the caller's trace, if its `traceparent` header names one."""
    from opentelemetry import propagate, trace

    begin, caller = tracer(endpoint).start_span, propagate.extract(headers)
    attributes = {f"kvmeld.{name}": value for name, value in fields.items()}
    request = begin(
        "collaborate", caller, trace.SpanKind.SERVER, attributes, start_time=int(start * 1e9)
    )
    inside = trace.set_span_in_context(request)
    for stage in stages:
        begin(stage.stage, inside, start_time=int(stage.start * 1e9)).end(int(stage.end * 1e9))
    if fields["status"] >= 500:
        request.set_status(trace.StatusCode.ERROR)
    request.end(int(end * 1e9))
