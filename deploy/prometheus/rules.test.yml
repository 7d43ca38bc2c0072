# promtool test rules deploy/prometheus/rules.test.yml
rule_files: [rules.yml]
evaluation_interval: 1m

tests:
  - name: drift exported by two replicas fires one alert, which then resolves
    interval: 1m
    input_series:
      - series: calibrant_alert_severity{instance="a", monitor="falls", kind="stale_temperature", severity="warning"}
        values: _ 1 1 stale
      - series: calibrant_alert_severity{instance="b", monitor="falls", kind="stale_temperature", severity="warning"}
        values: _ _ 1 stale
      - series: calibrant_alert_severity{instance="a", monitor="falls", kind="high_ece", severity="info"}
        values: 1x9
      - series: calibrant_silenced{instance="a", monitor="falls"}
        values: 0x9
    alert_rule_test:
      - {eval_time: 0m, alertname: CalibrationDrift}
      - eval_time: 2m
        alertname: CalibrationDrift
        exp_alerts:
          - exp_labels: {monitor: falls, kind: stale_temperature, severity: warning}
            exp_annotations:
              summary: Monitor falls is out of calibration (stale_temperature).
              runbook: >-
                Open /monitors/falls on calibrant. If the alert names only some segments, inspect
                those devices. Otherwise deploy the value that it suggests, or compare calibrators
                with POST /v1/monitors/falls/calibration/fit. If none helps, retrain.
      - {eval_time: 9m, alertname: CalibrationDrift}

  - name: each kind has one rule, and a silence mutes only its own monitor
    interval: 1m
    input_series:
      - {series: 'calibrant_alert_firing{monitor="idle", kind="no_data"}', values: "1"}
      - {series: 'calibrant_alert_severity{monitor="idle", kind="no_data", severity="warning"}', values: "1"}
      - {series: 'calibrant_alert_firing{monitor="idle", kind="unscored"}', values: "0"}
      - {series: 'calibrant_alert_firing{monitor="keyless", kind="unscored"}', values: "1"}
      - {series: 'calibrant_monitor_state{monitor="broken", state="error"}', values: "1"}
      - {series: 'calibrant_monitor_state{monitor="idle", state="firing"}', values: "1"}
      - {series: 'calibrant_silenced{monitor="muted"}', values: "1"}
      - {series: 'calibrant_alert_firing{monitor="muted", kind="no_data"}', values: "1"}
      - {series: 'calibrant_alert_firing{monitor="muted", kind="unscored"}', values: "1"}
      - {series: 'calibrant_alert_severity{monitor="muted", kind="bias", severity="warning"}', values: "1"}
    promql_expr_test:
      - expr: &firing count by (alertname, monitor, receiver) (ALERTS{alertstate="firing"})
        eval_time: 1m
        exp_samples:
          - {labels: '{alertname="CalibrantNoData", monitor="idle"}', value: 1}
          - {labels: '{alertname="CalibrantUnscored", monitor="keyless"}', value: 1}
          - {labels: '{alertname="CalibrantMonitorError", monitor="broken"}', value: 1}

  - name: the service is down only when no replica is left, even if targets are removed
    interval: 1m
    input_series:
      - {series: 'up{job="calibrant", instance="a"}', values: 0x10}
      - {series: 'up{job="calibrant", instance="b"}', values: 1x4 stale}
    promql_expr_test:
      - {expr: *firing, eval_time: 6m}
      - expr: *firing
        eval_time: 8m
        exp_samples:
          - {labels: '{alertname="CalibrantDown"}', value: 1}

  - name: sustained failures fire amid probes, but 4xx replies and a receiver with no backlog do not
    interval: 1m
    input_series:
      - {series: 'up{job="calibrant"}', values: 1x20}
      - {series: 'calibrant_http_requests_total{status="200"}', values: 0+60x20}
      - {series: 'calibrant_http_requests_total{status="200", route="/healthz"}', values: 0+6000x20}
      - {series: 'calibrant_http_requests_total{status="200", route="/metrics"}', values: 0+6000x20}
      - {series: 'calibrant_http_requests_total{status="422"}', values: 0+60x20}
      - {series: 'calibrant_http_requests_total{status="503"}', values: 0x8 30+30x11}
      - {series: 'calibrant_memory_used_bytes{instance="a"}', values: 2400000000x20}
      - {series: 'calibrant_memory_used_bytes{instance="b"}', values: 2500000000x20}
      - {series: 'calibrant_memory_budget_bytes{instance="a"}', values: 3758096384x20}
      - {series: 'calibrant_memory_budget_bytes{instance="b"}', values: 3758096384x20}
      - {series: 'calibrant_webhook_backlog{receiver="pager"}', values: 2x20}
      - {series: 'calibrant_webhook_up{receiver="pager"}', values: 0x20}
      - {series: 'calibrant_webhook_backlog{receiver="chat"}', values: 0x20}
      - {series: 'calibrant_webhook_up{receiver="chat"}', values: 0x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 8m}
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="CalibrantRequestsFailing"}', value: 1}
          - {labels: '{alertname="CalibrantMemoryLow"}', value: 1}
          - {labels: '{alertname="CalibrantWebhookFailing", receiver="pager"}', value: 1}

  - name: a failed scrape resolves nothing, and a rejected message fires at once
    interval: 1m
    input_series:
      - {series: 'up{job="calibrant"}', values: 1 1 0 1}
      - {series: 'calibrant_alert_severity{monitor="falls", kind="bias", severity="warning"}', values: 1 1 stale 1}
      - {series: 'calibrant_alert_firing{monitor="idle", kind="no_data"}', values: 1 1 stale 1}
      - {series: 'calibrant_webhook_rejected{receiver="pager"}', values: 0 1 stale 1}
      - {series: 'calibrant_webhook_rejected{receiver="chat"}', values: 0 0 stale 0}
    promql_expr_test:
      - expr: *firing
        eval_time: 2m
        exp_samples:
          - {labels: '{alertname="CalibrationDrift", monitor="falls"}', value: 1}
          - {labels: '{alertname="CalibrantNoData", monitor="idle"}', value: 1}
          - {labels: '{alertname="CalibrantWebhookRejected", receiver="pager"}', value: 1}
