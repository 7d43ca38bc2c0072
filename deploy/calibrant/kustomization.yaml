# Gives Kubernetes the same file that docker-compose.yml mounts.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: calibrant
    files: [calibrant.yml]
