# For a Prometheus that the operator runs, which ignores the pods' annotations. rules.sh adds the alerts.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

resources:
  - pod-monitor.yaml
