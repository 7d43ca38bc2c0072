# Run deploy/make-secrets once, then one of these. See docs/deployment.md.
#
#   docker compose up --detach
#   docker compose --profile cluster up --detach --scale calibrant=0
name: calibrant

x-service: &service
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-environment: &environment
  CALIBRANT_CONFIG: /etc/calibrant/calibrant.yml
  CALIBRANT_ADMIN_TOKEN_FILE: /run/secrets/admin_token
  CALIBRANT_INGEST_TOKEN_FILE: /run/secrets/ingest_token
  CALIBRANT_READ_TOKEN_FILE: /run/secrets/read_token

x-calibrant: &calibrant
  <<: *service
  build: {context: ., dockerfile: deploy/Dockerfile}
  stop_grace_period: 1m

x-config: &config ./deploy/calibrant/calibrant.yml:/etc/calibrant/calibrant.yml:ro

x-replica: &replica
  <<: *calibrant
  profiles: [cluster]
  depends_on: [nats-0, nats-1, nats-2]
  environment:
    <<: *environment
    CALIBRANT_NATS_FILE: /run/secrets/nats_url
  secrets: [admin_token, ingest_token, read_token, nats_url]
  volumes: [*config]
  networks:
    default: {aliases: [calibrant-metrics]}
    journal: {}

x-nats: &nats
  <<: *service
  profiles: [cluster]
  image: nats:2.15.1-alpine
  entrypoint: [sh, /etc/cluster/start-nats]
  secrets: [nats_password]
  networks:
    journal: {aliases: [nats]}

x-cluster-config: &cluster-config ./deploy/cluster:/etc/cluster:ro

services:
  calibrant:
    <<: *calibrant
    environment: *environment
    secrets: [admin_token, ingest_token, read_token]
    volumes: [*config, "calibrant:/data"]
    networks:
      default: {aliases: [calibrant-metrics]}
    ports: ["127.0.0.1:8000:8000"]

  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    secrets: [read_token]
    volumes: ["./deploy/prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    ports: ["127.0.0.1:9090:9090"]

  alertmanager:
    <<: *service
    image: prom/alertmanager:v0.28.1
    command:
      - --config.file=/etc/alertmanager/alertmanager.yml
      - --storage.path=/alertmanager
      - --cluster.listen-address=
    volumes: ["./deploy/alertmanager:/etc/alertmanager:ro", "alertmanager:/alertmanager"]
    ports: ["127.0.0.1:9093:9093"]

  grafana:
    <<: *service
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /run/secrets/grafana_password
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/calibrant.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
    secrets: [grafana_password]
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    ports: ["127.0.0.1:3000:3000"]

  proxy:
    <<: *service
    profiles: [cluster]
    image: haproxy:3.2-alpine
    command: [haproxy, -f, /etc/cluster/haproxy.cfg]
    depends_on: [calibrant-0, calibrant-1, calibrant-2]
    volumes: [*cluster-config]
    ports: ["127.0.0.1:8080:8000"]

  calibrant-0: *replica
  calibrant-1: *replica
  calibrant-2: *replica

  nats-0: {<<: *nats, hostname: nats-0, volumes: [*cluster-config, "nats-0:/data"]}
  nats-1: {<<: *nats, hostname: nats-1, volumes: [*cluster-config, "nats-1:/data"]}
  nats-2: {<<: *nats, hostname: nats-2, volumes: [*cluster-config, "nats-2:/data"]}

networks:
  journal: {internal: true}

volumes:
  calibrant:
  prometheus:
  alertmanager:
  grafana:
  nats-0:
  nats-1:
  nats-2:

secrets:
  admin_token: {file: deploy/secrets/admin_token}
  ingest_token: {file: deploy/secrets/ingest_token}
  read_token: {file: deploy/secrets/read_token}
  grafana_password: {file: deploy/secrets/grafana_password}
  nats_password: {file: deploy/secrets/nats_password}
  nats_url: {file: deploy/secrets/nats_url}
