# For `promtool test rules`. Each alert has a case that fires it, and a similar case that does not.
rule_files:
  - ../../../docker/prometheus/alerts.yml
evaluation_interval: 1m

tests:
  - name: the last replica is down
    interval: 1m
    input_series:
      - {series: 'deformserve_ready{instance="a"}', values: 1 1 stale}
      - {series: 'deformserve_ready{instance="b"}', values: 1x9 stale}
    alert_rule_test:
      - {eval_time: 9m, alertname: DeformserveDown}
      - eval_time: 13m
        alertname: DeformserveDown
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: No replica of deformserve responds to scrapes.}

  - name: no ready worker, a brief restart, a warmup and one missing worker
    interval: 1m
    input_series:
      - {series: 'deformserve_workers_live{instance="dead"}', values: 2x7 0x12}
      - {series: 'deformserve_workers_live{instance="brief"}', values: 2x10 0 0 2x7}
      - {series: 'deformserve_workers_live{instance="new"}', values: _x8 0x5 2x6}
      - {series: 'deformserve_workers_live{instance="short"}', values: 1x20}
      - {series: 'process_start_time_seconds{instance="dead"}', values: 0x20}
      - {series: 'process_start_time_seconds{instance="brief"}', values: 0x20}
      - {series: 'process_start_time_seconds{instance="new"}', values: _x8 480x12}
      - {series: 'deformserve_workers_wanted{instance="dead"}', values: 2x20}
      - {series: 'deformserve_workers_wanted{instance="brief"}', values: 2x20}
      - {series: 'deformserve_workers_wanted{instance="short"}', values: 2x20}
    alert_rule_test:
      - eval_time: 12m
        alertname: DeformserveNoReadyWorker
        exp_alerts:
          - exp_labels: {severity: critical, instance: dead}
            exp_annotations: {summary: dead has no ready worker. See /readyz for the reason.}
      - eval_time: 20m
        alertname: DeformserveWorkersMissing
        exp_alerts:
          - exp_labels: {severity: warning, instance: short}
            exp_annotations: {summary: short has fewer ready workers than configured. See its log for start errors.}

  - name: three restarts fire the alert, and two do not
    interval: 1m
    input_series:
      - {series: 'deformserve_worker_restarts_total{instance="a"}', values: 0x10 1 2 3x10}
      - {series: 'deformserve_worker_restarts_total{instance="b"}', values: 0x10 1 2x11}
    alert_rule_test:
      - eval_time: 20m
        alertname: DeformserveWorkersRestarting
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: a is restarting workers repeatedly. See its log for the exit reasons.}

  - name: load shedding and server errors, excluding health checks and client errors
    interval: 1m
    input_series:
      - {series: 'deformserve_requests_total{job="x",instance="a",route="/v1/detect",status="200"}', values: 0+90x20}
      - {series: 'deformserve_requests_total{job="x",instance="a",route="/v1/detect",status="429"}', values: 0+10x20}
      - {series: 'deformserve_requests_total{job="x",instance="a",route="/healthz",status="200"}', values: 0+9000x20}
      - {series: 'deformserve_requests_total{job="x",instance="b",route="/v1/detect",status="200"}', values: 0+80x20}
      - {series: 'deformserve_requests_total{job="x",instance="b",route="/v2/models/m/infer",status="504"}', values: 0+20x20}
      - {series: 'deformserve_requests_total{job="y",instance="c",route="/v1/detect",status="400"}', values: 0+1000x20}
      - {series: 'deformserve_requests_total{job="y",instance="c",route="/v1/detect",status="429"}', values: 0+9x20}
      - {series: 'deformserve_requests_total{job="y",instance="c",route="/v1/detect",status="500"}', values: 0+9x20}
      - {series: 'deformserve_requests_total{job="y",instance="c",route="/readyz",status="503"}', values: 0+500x20}
    alert_rule_test:
      - {eval_time: 3m, alertname: DeformserveShedding}
      - eval_time: 10m
        alertname: DeformserveShedding
        exp_alerts:
          - exp_labels: {severity: warning, job: x}
            exp_annotations: {summary: 5% of requests are rejected with status 429. Add replicas.}
      - eval_time: 10m
        alertname: DeformserveErrors
        exp_alerts:
          - exp_labels: {severity: critical, job: x, instance: b}
            exp_annotations: {summary: 20% of requests to b fail or time out.}

  - name: high latency, despite fast rejections
    interval: 1m
    input_series:
      - {series: 'deformserve_request_seconds_bucket{job="x",route="/v1/detect",outcome="served",le="5"}', values: 0+90x20}
      - {series: 'deformserve_request_seconds_bucket{job="x",route="/v1/detect",outcome="served",le="10"}', values: 0+100x20}
      - {series: 'deformserve_request_seconds_bucket{job="x",route="/v1/detect",outcome="served",le="+Inf"}', values: 0+100x20}
      - {series: 'deformserve_request_seconds_bucket{job="x",route="/v1/detect",outcome="refused",le="5"}', values: 0+900x20}
      - {series: 'deformserve_request_seconds_bucket{job="x",route="/v1/detect",outcome="refused",le="10"}', values: 0+900x20}
      - {series: 'deformserve_request_seconds_bucket{job="x",route="/v1/detect",outcome="refused",le="+Inf"}', values: 0+900x20}
      - {series: 'deformserve_request_seconds_bucket{job="y",route="/v1/detect",outcome="served",le="5"}', values: 0+96x20}
      - {series: 'deformserve_request_seconds_bucket{job="y",route="/v1/detect",outcome="served",le="10"}', values: 0+100x20}
      - {series: 'deformserve_request_seconds_bucket{job="y",route="/v1/detect",outcome="served",le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - eval_time: 15m
        alertname: DeformserveSlow
        exp_alerts:
          - exp_labels: {severity: warning, job: x}
            exp_annotations: {summary: p95 request latency exceeds 5 s. See the latency by stage.}

  - name: a reload fails, and the next succeeds
    interval: 1m
    input_series:
      - {series: 'deformserve_last_reload_failed{instance="a"}', values: 0 1 1 0}
    alert_rule_test:
      - eval_time: 2m
        alertname: DeformserveReloadFailed
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "a failed to reload, and serves its previous model. Fix the bundle before a restart."}
      - {eval_time: 3m, alertname: DeformserveReloadFailed}
