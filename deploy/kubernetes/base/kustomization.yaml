# One server on a volume. It needs the secret `calibrant`: see docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: calibrant
resources: [../../calibrant, calibrant.yaml, services.yaml]
images:
  - {name: calibrant, newName: calibrant, newTag: 0.1.0}
