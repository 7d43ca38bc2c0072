global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [rules.yml]

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["alertmanager:9093"]

scrape_configs:
  - job_name: calibrant
    authorization:
      credentials_file: /run/secrets/read_token
    # The name has one address for the single service, or one for each replica.
    dns_sd_configs:
      - {names: [calibrant-metrics], type: A, port: 8000}
