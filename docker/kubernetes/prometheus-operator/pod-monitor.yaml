apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: deformserve
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      app.kubernetes.io/name: deformserve
  podMetricsEndpoints:
    - port: http
      interval: 15s
