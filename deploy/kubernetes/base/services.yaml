# The address for clients.
apiVersion: v1
kind: Service
metadata:
  name: calibrant
spec:
  selector: {app.kubernetes.io/name: calibrant}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# Per-pod DNS for Prometheus and the proxy. It includes unready pods, whose replies give the cause.
apiVersion: v1
kind: Service
metadata:
  name: calibrant-pods
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: calibrant}
  ports:
    - {name: http, port: 8000, targetPort: http}
