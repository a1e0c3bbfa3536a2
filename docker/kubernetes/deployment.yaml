apiVersion: apps/v1
kind: Deployment
metadata:
  name: deformserve
spec:
  replicas: 2
  selector:
    matchLabels: {}
  # A new pod may wait for a node, pull gigabytes and then warm up.
  progressDeadlineSeconds: 1800
  strategy:
    rollingUpdate:
      # A rolling update therefore needs one spare GPU.
      maxSurge: 1
      maxUnavailable: 0
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
        prometheus.io/path: /metrics
    spec:
      # Exceeds DRAIN_DELAY + BODY_TIMEOUT + REQUEST_TIMEOUT, so that every accepted request completes.
      terminationGracePeriodSeconds: 440
      automountServiceAccountToken: false
      # Service links would define DEFORMSERVE_* variables, which could collide with the settings.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: deformserve
      containers:
        - name: deformserve
          image: deformserve
          ports:
            - name: http
              containerPort: 8000
          env:
            # Fail at startup, instead of falling back to the CPU, if the container has no GPU.
            - name: DEFORMSERVE_DEVICE
              value: cuda
            # Seconds for every node and ingress to remove the pod's endpoint. It replaces a preStop sleep.
            - name: DEFORMSERVE_DRAIN_DELAY
              value: "15"
            - name: DEFORMSERVE_API_KEY
              valueFrom:
                secretKeyRef:
                  name: deformserve
                  key: api-key
                  optional: true
          resources:
            requests:
              cpu: "6"
              memory: 12Gi
              ephemeral-storage: 2Gi
              nvidia.com/gpu: 1
            limits:
              # The service derives its thread counts from this limit, or from the node's cores if there is none.
              cpu: "6"
              memory: 12Gi
              nvidia.com/gpu: 1
          startupProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 190
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          # Checks only the API server process, which restarts failed workers and retries their requests.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: scratch
              mountPath: /tmp
      volumes:
        - name: scratch
          emptyDir: {}
