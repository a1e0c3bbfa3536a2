apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: deformserve
spec:
  scaleTargetRef:
    name: deformserve
  minReplicaCount: 2
  maxReplicaCount: 20
  triggers:
    - type: prometheus
      metadata:
        # The Prometheus that scrapes the pods. This is the operator's own Service, in the namespace `monitoring`.
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        # Set the namespace of your deployment. KEDA divides the sum by the replica count.
        query: sum(avg_over_time(deformserve_queue_depth{namespace="default"}[1m]))
        # One batch running and one waiting.
        threshold: "32"
        # An empty result is an error, so that a wrong query is not mistaken for an idle service.
        ignoreNullValues: "false"
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleUp:
          # A small overload fills the queue, so its depth overstates the replicas needed.
          policies:
            - {type: Percent, value: 50, periodSeconds: 120}
        scaleDown:
          # A little spare capacity empties the queue, and a new replica takes minutes to start.
          stabilizationWindowSeconds: 600
          policies:
            - {type: Pods, value: 1, periodSeconds: 120}
