# A node drain evicts at most one pod of each kind at a time.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: calibrant
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: calibrant}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: calibrant-proxy
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: calibrant-proxy}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: nats
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: nats}
