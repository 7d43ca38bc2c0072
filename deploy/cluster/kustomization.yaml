# Gives the Kubernetes overlay the same files that docker-compose.yml mounts.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: nats
    files: [nats.conf, start-nats]
  - name: proxy
    files: [haproxy.cfg]
