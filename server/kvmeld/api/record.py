"""What operators learn of a request: metrics, one log line, and a trace. None holds any text."""

import logging
import re
import time
import uuid
from collections.abc import Mapping

from kvmeld.api.metrics import Metrics
from kvmeld.api.tracing import export
from kvmeld.events import Delta, Done, Event, ModelInfo, RequestError
from kvmeld.workers.pool import Ticket

log = logging.getLogger("kvmeld.requests")

_PLAIN_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)


class Record:
    def __init__(self, headers: Mapping[str, str], metrics: Metrics, otlp: str | None) -> None:
        self.id = f"chatcmpl-{uuid.uuid4().hex}"
        self._headers, self._metrics, self._otlp = headers, metrics, otlp
        self._began, self._epoch = time.perf_counter(), time.time()
        self._labels = "", ""  # the model and the method asked for, if they are served
        self._ticket: Ticket | None = None
        self._latest: dict[int, float] = {}  # when each choice's last token came
        self._finishes: list[str] = []
        self._over = False

    def follow(self, ticket: Ticket, models: list[ModelInfo]) -> None:
        request, self._ticket, ticket.on_event = ticket.request, ticket, self.see
        for model in models:
            if request.model == model.name or (request.model is None and len(models) == 1):
                self._labels = model.name, request.method or model.methods[0]

    def see(self, event: Event) -> None:
        now, metrics = time.perf_counter(), self._metrics
        if isinstance(event, Delta):
            if not self._latest:
                metrics.first_token.labels(*self._labels).observe(now - self._began)
                self._between_tokens = metrics.between_tokens.labels(*self._labels)
            elif event.choice in self._latest:
                self._between_tokens.observe(now - self._latest[event.choice])
            self._latest[event.choice] = now
            self._finishes += [event.finish] if event.finish else []
        elif isinstance(event, Done | RequestError) and not self._over:
            self._over = True
            self._end(event, now - self._began)

    def _end(self, last: Done | RequestError, seconds: float) -> None:
        model, method = self._labels
        self._metrics.ended.labels(model, method).inc()
        fields: dict[str, object] = {"request_id": self.id, "model": model, "method": method}
        if _PLAIN_ID.fullmatch(theirs := self._headers.get("x-request-id", "")):
            fields["client_request_id"] = theirs
        if self._ticket and self._ticket.worker:
            fields["worker"] = self._ticket.worker.index
        if isinstance(last, Done):
            self._metrics.record(self._labels, last, self._finishes[0], seconds)
            fields |= {"status": 200, "answered_by": last.method}
            for role, work in last.work.items():
                fields |= {
                    f"{role}_{name}_tokens": count for name, count in vars(work).items() if count
                }
        else:
            code = last.code or "bad_request"
            self._metrics.errors.labels(model, method, last.status, code).inc()
            fields |= {"status": last.status, "code": code}
        log.info("request", extra={"fields": fields | {"seconds": round(seconds, 4)}})
        if self._otlp:
            spans = last.spans if isinstance(last, Done) else []
            export(self._otlp, self._headers, fields, self._epoch, self._epoch + seconds, spans)
