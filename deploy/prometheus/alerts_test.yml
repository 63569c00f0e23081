# promtool test rules deploy/prometheus/alerts_test.yml
rule_files: [alerts.yml]
tests:
  - name: each fault fires its alert, and a healthy server none
    interval: 1m
    input_series:
      - {series: 'up{job="kvmeld", instance="well"}', values: 1x20}
      - {series: 'kvmeld_workers_ready{instance="well"}', values: 0 0 1x18}
      - {series: 'kvmeld_worker_restarts_total{instance="well"}', values: 0x9 1x10}
      - {series: 'kvmeld_requests_total{instance="well"}', values: 0+100x20}
      - {series: 'kvmeld_request_errors_total{instance="well", status="400"}', values: 0+50x20}
      - {series: 'kvmeld_request_errors_total{instance="well", status="503"}', values: 0+1x20}
      - {series: 'kvmeld_kv_cache_usage_ratio{instance="well"}', values: 0.9x20}
      - {series: 'up{job="kvmeld", instance="gone"}', values: 0x20}
      - {series: 'kvmeld_workers_ready{instance="ill"}', values: 0x20}
      - {series: 'kvmeld_worker_restarts_total{instance="ill"}', values: 0+1x20}
      - {series: 'kvmeld_requests_total{instance="ill"}', values: 0+100x20}
      - {series: 'kvmeld_request_errors_total{instance="ill", status="503"}', values: 0+10x20}
      - {series: 'kvmeld_request_errors_total{instance="ill", status="429"}', values: 0+10x20}
      - {series: 'kvmeld_kv_cache_usage_ratio{instance="ill"}', values: 0.99x20}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 3m
        exp_samples:
          - {labels: '{alertname="KvmeldWorkersRestarting", instance="ill"}', value: 1}
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 19m
        exp_samples:
          - {labels: '{alertname="KvmeldDown", instance="gone"}', value: 1}
          - {labels: '{alertname="KvmeldDown", instance="ill"}', value: 1}
          - {labels: '{alertname="KvmeldWorkersRestarting", instance="ill"}', value: 1}
          - {labels: '{alertname="KvmeldErrors", instance="ill"}', value: 1}
          - {labels: '{alertname="KvmeldOverloaded", instance="ill"}', value: 1}
          - {labels: '{alertname="KvmeldKvMemoryFull", instance="ill"}', value: 1}
