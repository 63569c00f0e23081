# The server on a CPU, with Prometheus and Grafana. On a GPU, add: -f deploy/compose.gpu.yml
name: kvmeld

services:
  kvmeld:
    build: {context: .}
    init: true
    restart: unless-stopped
    stop_grace_period: 60s
    environment:
      KVMELD_NO_AUTH: "true" # only this machine can reach the port
      KVMELD_ALLOWED_HOST: kvmeld # the name that Prometheus scrapes
      KVMELD_API_KEY: # each of these is passed on if it is set
      KVMELD_ADAPTER:
      KVMELD_WORKERS:
      HF_TOKEN:
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["models:/cache"]

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./deploy/prometheus:/etc/prometheus:ro", "metrics:/prometheus"]

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment: # anyone on this machine may look, and there is no account
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/kvmeld.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./deploy/grafana/datasource.yml:/etc/grafana/provisioning/datasources/kvmeld.yml:ro
      - ./deploy/grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/kvmeld.yml:ro
      - ./deploy/grafana/kvmeld.json:/etc/grafana/dashboards/kvmeld.json:ro

volumes:
  models:
  metrics:
