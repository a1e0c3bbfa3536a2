# kubectl apply -k docker/kubernetes. See docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - deployment.yaml
  - service.yaml
  - disruption-budget.yaml

labels:
  - pairs:
      app.kubernetes.io/name: deformserve
    includeSelectors: true

images:
  # Set the registry and tag of your image.
  - name: deformserve
    newName: registry.example/deformserve
    newTag: gpu

# components:
#   - keda
#   - cpu
#   - prometheus-operator
