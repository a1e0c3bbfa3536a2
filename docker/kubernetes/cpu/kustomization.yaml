# Runs without a GPU. Set the CPU image in `images`.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: deformserve
      spec:
        template:
          spec:
            tolerations: null
            containers:
              - name: deformserve
                env:
                  - name: DEFORMSERVE_DEVICE
                    value: cpu
                resources:
                  requests: {cpu: "4", memory: 6Gi, nvidia.com/gpu: null}
                  limits: {cpu: "4", memory: 6Gi, nvidia.com/gpu: null}
  - target:
      kind: ScaledObject
    patch: |
      - op: replace
        path: /spec/triggers/0/metadata/threshold
        value: "6"
