apiVersion: 1
providers:
  - name: deformserve
    type: file
    options:
      path: /etc/grafana/dashboards
