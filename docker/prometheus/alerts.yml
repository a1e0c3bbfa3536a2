groups:
  - name: deformserve
    rules:
      - alert: DeformserveDown
        expr: absent(deformserve_ready)
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: No replica of deformserve responds to scrapes.

      - alert: DeformserveNoReadyWorker
        # Excludes replicas in their first 300 s, which may still be warming up.
        expr: deformserve_workers_live == 0 unless (time() - process_start_time_seconds < 300)
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} has no ready worker. See /readyz for the reason."

      - alert: DeformserveWorkersMissing
        expr: 0 < deformserve_workers_live < deformserve_workers_wanted
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has fewer ready workers than configured. See its log for start errors."

      - alert: DeformserveWorkersRestarting
        expr: increase(deformserve_worker_restarts_total[15m]) > 2.5
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} is restarting workers repeatedly. See its log for the exit reasons."

      - alert: DeformserveShedding
        expr: |
          sum without (instance, pod, route, status) (rate(deformserve_requests_total{status="429"}[5m]))
            / sum without (instance, pod, route, status) (rate(deformserve_requests_total{route=~".*/(detect|infer)"}[5m]))
            > 0.01
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests are rejected with status 429. Add replicas."

      - alert: DeformserveErrors
        # Per replica, because the sum over all replicas would hide one failing GPU.
        expr: |
          sum without (route, status) (rate(deformserve_requests_total{route=~".*/(detect|infer)", status=~"5.."}[5m]))
            / sum without (route, status) (rate(deformserve_requests_total{route=~".*/(detect|infer)"}[5m]))
            > 0.01
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.instance }} fail or time out."

      - alert: DeformserveSlow
        expr: |
          histogram_quantile(0.95, sum without (instance, pod, route, outcome) (
            rate(deformserve_request_seconds_bucket{route=~".*/(detect|infer)", outcome="served"}[5m])
          )) > 5
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: p95 request latency exceeds 5 s. See the latency by stage.

      - alert: DeformserveReloadFailed
        expr: deformserve_last_reload_failed == 1
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} failed to reload, and serves its previous model. Fix the bundle before a restart."
