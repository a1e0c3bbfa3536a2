apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: deformserve
spec:
  maxUnavailable: 1
  # A pod whose GPU has failed must not block the draining of its node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: deformserve
