groups:
  - name: kvmeld
    rules:
      - alert: KvmeldDown
        expr: up{job="kvmeld"} == 0 or kvmeld_workers_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: No request can be served.}
      - alert: KvmeldWorkersRestarting
        expr: sum by (instance) (increase(kvmeld_worker_restarts_total[15m])) > 2
        labels: {severity: warning}
        annotations: {summary: Workers keep dying or stalling.}
      - alert: KvmeldErrors
        expr: |
          sum by (instance) (rate(kvmeld_request_errors_total{status=~"5.."}[5m]))
            / sum by (instance) (rate(kvmeld_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations: {summary: Over 5% of requests fail.}
      - alert: KvmeldOverloaded
        expr: sum by (instance) (rate(kvmeld_request_errors_total{status="429"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: Requests are being turned away.}
      - alert: KvmeldKvMemoryFull
        expr: kvmeld_kv_cache_usage_ratio > 0.95
        for: 10m
        labels: {severity: warning}
        annotations: {summary: Requests are waiting for KV memory.}
