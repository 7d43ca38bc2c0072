apiVersion: apps/v1
kind: Deployment
metadata:
  name: calibrant-proxy
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: calibrant-proxy}
  template:
    metadata:
      labels: {app.kubernetes.io/name: calibrant-proxy}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: calibrant-proxy}
      containers:
        - name: haproxy
          image: haproxy:3.2-alpine
          args: [haproxy, -f, /etc/cluster/haproxy.cfg]
          env:
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            # HAProxy's resolver has no search path, so it needs fully qualified names.
            - {name: DOMAIN, value: .calibrant-pods.$(NAMESPACE).svc.cluster.local}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /healthz, port: http}
          livenessProbe:
            tcpSocket: {port: http}
          resources:
            requests: {cpu: 250m, memory: 128Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/cluster, readOnly: true}
      volumes:
        - {name: config, configMap: {name: proxy}}
