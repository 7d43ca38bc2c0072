# calibrant decides when a monitor has drifted, so these rules set no thresholds on its scores.
# Every replica exports every monitor, hence `max by (monitor)`. A failed scrape or a restart removes
# every series, and `keep_firing_for` (Prometheus 2.42) stops that from resolving an alert.
groups:
  - name: calibrant-monitors
    rules:
      - alert: CalibrationDrift
        expr: |
          max by (monitor, kind) (
            calibrant_alert_severity{severity="warning", kind!~"no_data|unscored"}
          )
          unless on (monitor) max by (monitor) (calibrant_silenced) == 1
        keep_firing_for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Monitor {{ $labels.monitor }} is out of calibration ({{ $labels.kind }})."
          runbook: >-
            Open /monitors/{{ $labels.monitor }} on calibrant. If the alert names only some
            segments, inspect those devices. Otherwise deploy the value that it suggests, or
            compare calibrators with POST /v1/monitors/{{ $labels.monitor }}/calibration/fit.
            If none helps, retrain.

      - alert: CalibrantNoData
        expr: |
          max by (monitor) (calibrant_alert_firing{kind="no_data"}) == 1
          unless on (monitor) max by (monitor) (calibrant_silenced) == 1
        keep_firing_for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Predictions or outcomes have stopped reaching monitor {{ $labels.monitor }}."
          runbook: >-
            Check the job that posts to it, and the replies that it gets. If the model is retired,
            delete the monitor.

      - alert: CalibrantUnscored
        expr: |
          max by (monitor) (calibrant_alert_firing{kind="unscored"}) == 1
          unless on (monitor) max by (monitor) (calibrant_silenced) == 1
        keep_firing_for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Monitor {{ $labels.monitor }} receives rows that it cannot score."
          runbook: >-
            Open /monitors/{{ $labels.monitor }} on calibrant. The alert there names the cause,
            and the key or setting to change.

      - alert: CalibrantMonitorError
        expr: max by (monitor) (calibrant_monitor_state{state="error"})
        keep_firing_for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Monitor {{ $labels.monitor }} has stopped and refuses rows."
          runbook: >-
            Read `error` in its report, and the service's log. Restore a backup, or delete the
            monitor to start it afresh. Other monitors are not affected.

  - name: calibrant-service
    rules:
      - alert: CalibrantDown
        expr: absent(up{job="calibrant"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No instance of calibrant can be scraped, so drift would go unnoticed.
          runbook: >-
            Read the service's log, and the scrape error on Prometheus's targets page. A 401 there
            means that Prometheus has the wrong read token.

      - alert: CalibrantRequestsFailing
        expr: |
          sum(rate(calibrant_http_requests_total{status=~"5..", route!~"/healthz|/readyz|/metrics"}[5m]))
          / sum(rate(calibrant_http_requests_total{route!~"/healthz|/readyz|/metrics"}[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of calibrant's requests are failing."
          runbook: >-
            GET /readyz names the cause, which is usually a full disk or NATS without a quorum.
            Senders must retry what was refused.

      - alert: CalibrantMemoryLow
        # 1 GiB of the budget is reserved for the process itself.
        expr: (calibrant_memory_used_bytes - 2^30) / (calibrant_memory_budget_bytes - 2^30) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The monitors of {{ $labels.instance }} will soon be unable to grow."
          runbook: >-
            Find those with many rows in calibrant_pending_rows. Send their outcomes, shorten
            outcomes.timeout, delete retired monitors, or raise max_memory.

      - alert: CalibrantWebhookFailing
        expr: |
          max by (receiver) (calibrant_webhook_backlog) > 0
          and min by (receiver) (calibrant_webhook_up) == 0
        for: 10m
        keep_firing_for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Alerts are not reaching the receiver {{ $labels.receiver }}."
          runbook: >-
            Run `calibrant test-webhook` to see what the receiver answers. Waiting alerts are kept,
            and sent when it recovers.

      - alert: CalibrantWebhookRejected
        expr: max by (receiver) (calibrant_webhook_rejected) > 0
        keep_firing_for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The receiver {{ $labels.receiver }} has rejected alerts."
          runbook: >-
            Its url or routing_key is probably wrong: run `calibrant test-webhook`. Correct it and
            restart calibrant, which sends the rejected alerts again.
