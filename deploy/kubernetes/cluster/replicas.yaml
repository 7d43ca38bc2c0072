# Replicas keep nothing on disk, and clients reach them through the proxy.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: calibrant
spec:
  replicas: 3
  volumeClaimTemplates: null
  template:
    spec:
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: calibrant}
      containers:
        - name: calibrant
          env:
            - {name: CALIBRANT_NATS_FILE, value: /run/secrets/nats_url}
          volumeMounts:
            - {mountPath: /data, $patch: delete}
---
apiVersion: v1
kind: Service
metadata:
  name: calibrant
spec:
  selector: {app.kubernetes.io/name: calibrant-proxy}
