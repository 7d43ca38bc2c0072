# Three replicas on three NATS nodes, behind two proxies that hash on the monitor's name.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: calibrant
resources: [../base, ../../cluster, nats.yaml, proxy.yaml, budgets.yaml]
patches:
  - path: replicas.yaml
