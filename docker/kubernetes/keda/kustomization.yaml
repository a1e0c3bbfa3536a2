# Autoscaling. Requires KEDA. Set the Prometheus address and the namespace in scaled-object.yaml.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

resources:
  - scaled-object.yaml

patches:
  # Otherwise each `kubectl apply` would reset the autoscaler's replica count.
  - target:
      kind: Deployment
    patch: |
      - op: remove
        path: /spec/replicas
