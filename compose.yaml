# The service on port 8000, Prometheus on 9090 and Grafana on 3000. See docs/deployment.md.
# On GPUs: docker compose -f compose.yaml -f docker/compose.gpu.yaml up

x-hardening: &hardening
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local

x-image: &image
  build:
    context: .
    dockerfile: docker/Dockerfile
    args:
      DEVICE: cpu
  image: deformserve:cpu
  pull_policy: build
  init: true

services:
  deformserve:
    <<: [*hardening, *image]
    ports:
      - 127.0.0.1:${PORT_SERVICE:-8000}:8000
    # An entry here overrides deformserve.env even when it is empty. So each one gets its DEFORMSERVE_ prefix only if
    # the shell or .env gives it a value.
    environment:
      - ${BUNDLE:+DEFORMSERVE_}BUNDLE=${BUNDLE:-}
      - ${DEFORMSERVE_SIZE:+DEFORMSERVE_}SIZE=${DEFORMSERVE_SIZE:-}
      - ${DEFORMSERVE_API_KEY:+DEFORMSERVE_}API_KEY=${DEFORMSERVE_API_KEY:-}
    env_file:
      - path: deformserve.env
        required: false
    volumes:
      # Mounts the parent directory: an export replaces the bundle's directory, and a mount would keep the old inode.
      - ${BUNDLES:-bundles}:/bundles:ro
    restart: unless-stopped
    # Exceeds DRAIN_DELAY + BODY_TIMEOUT + REQUEST_TIMEOUT, so that every accepted request completes.
    stop_grace_period: 430s

  # docker compose run --rm export [CHECKPOINT] -o NAME
  export:
    <<: [*hardening, *image]
    profiles: [tools]
    entrypoint: [deformserve, export]
    volumes:
      - ${BUNDLES:-bundles}:/bundles
    healthcheck:
      disable: true

  prometheus:
    <<: *hardening
    image: prom/prometheus:v3.16.0
    ports:
      - 127.0.0.1:${PORT_PROMETHEUS:-9090}:9090
    volumes:
      - ./docker/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    <<: *hardening
    image: grafana/grafana:13.3.1
    ports:
      - 127.0.0.1:${PORT_GRAFANA:-3000}:3000
    environment:
      # Anonymous read-only access, with no accounts or passwords.
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/deformserve.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      # The preinstaller would try to update the bundled Prometheus plugin, and unload it on a read-only root.
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
    volumes:
      - ./docker/grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./docker/grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./docker/grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    tmpfs: [/tmp]
    depends_on: [prometheus]
    restart: unless-stopped

volumes:
  bundles:
  prometheus:
  grafana:
