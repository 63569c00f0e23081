apiVersion: 1
providers:
  - {name: kvmeld, type: file, options: {path: /etc/grafana/dashboards}}
