apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: calibrant
spec:
  # The embedded store has one writer. For more replicas, use the cluster overlay.
  replicas: 1
  serviceName: calibrant-pods
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: calibrant}
  template:
    metadata:
      labels: {app.kubernetes.io/name: calibrant}
    spec:
      automountServiceAccountToken: false
      # Service links would set CALIBRANT_PORT to the service's address.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: calibrant
          image: calibrant
          env:
            - {name: CALIBRANT_CONFIG, value: /etc/calibrant/calibrant.yml}
            - {name: CALIBRANT_ADMIN_TOKEN_FILE, value: /run/secrets/admin_token}
            - {name: CALIBRANT_INGEST_TOKEN_FILE, value: /run/secrets/ingest_token}
            - {name: CALIBRANT_READ_TOKEN_FILE, value: /run/secrets/read_token}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: config, mountPath: /etc/calibrant, readOnly: true}
            - {name: secrets, mountPath: /run/secrets, readOnly: true}
      volumes:
        - {name: config, configMap: {name: calibrant}}
        - {name: secrets, secret: {secretName: calibrant}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
