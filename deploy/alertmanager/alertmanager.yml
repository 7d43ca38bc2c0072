route:
  receiver: on-call
  group_by: [alertname, monitor]
  group_wait: 30s
  group_interval: 5m
  repeat_interval: 12h

receivers:
  # Alerts appear only in Alertmanager's UI until this receiver has an integration, such as:
  #   webhook_configs: [{url: "https://example.org/hook"}]
  - name: on-call
