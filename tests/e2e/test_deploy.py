"""The files in deploy/, checked with the programs that consume them."""

import json
import re
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import httpx
import pytest
from ruamel.yaml import YAML

from calibrant.server.config import Config
from tests.support import showcase
from tests.support.processes import find_free_ports, wait_until
from tests.support.receiver import Receiver
from tests.support.server import Server

ROOT_DIRECTORY = Path(__file__).parents[2]
DEPLOY_DIRECTORY = ROOT_DIRECTORY / "deploy"


def run_command(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT_DIRECTORY, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@contextmanager
def run_in_background(*command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def copy_with_replacements(source, directory, replacements):
    """Copy `source` into `directory`, replacing container paths and addresses with local ones."""
    text = source.read_text()
    for old, new in replacements.items():
        assert old in text, f"{old!r} is not in {source}"
        text = text.replace(old, str(new))
    (directory / source.name).write_text(text)
    return directory / source.name


@pytest.fixture
def secrets_directory(tmp_path):
    run_command(DEPLOY_DIRECTORY / "make-secrets", tmp_path / "secrets")
    return tmp_path / "secrets"


def build_service_env(secrets_directory):
    tokens = {
        f"CALIBRANT_{role.upper()}_TOKEN": (secrets_directory / f"{role}_token").read_text()
        for role in ("admin", "read")
    }
    return tokens | {"CALIBRANT_CONFIG": str(DEPLOY_DIRECTORY / "calibrant/calibrant.yml")}


def test_secrets_are_distinct_private_and_never_overwritten(secrets_directory):
    contents = {file.name: file.read_text() for file in secrets_directory.iterdir()}
    run_command(DEPLOY_DIRECTORY / "make-secrets", secrets_directory)
    assert {file.name: file.read_text() for file in secrets_directory.iterdir()} == contents
    assert len(set(contents.values())) == len(contents)
    assert min(map(len, contents.values())) >= 32
    assert secrets_directory.stat().st_mode & 0o077 == 0


def test_alert_rules_pass_promtool_tests(require_program):
    assert "SUCCESS" in run_command(
        require_program("promtool"), "test", "rules", "deploy/prometheus/rules.test.yml"
    )


def test_compose_ports_are_loopback_and_references_exist(require_program, secrets_directory):
    command = [require_program("docker-compose"), "--profile=cluster", "config", "--format=json"]
    project = json.loads(run_command(*command))
    for service in project["services"].values():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        mounts = [v["source"] for v in service["volumes"] if v["type"] == "bind"]
        assert all(Path(source).exists() for source in mounts)
        for name, value in service.get("environment", {}).items():
            if name.endswith("_FILE"):
                assert value in [secret["target"] for secret in service["secrets"]]
            if setting := re.fullmatch(r"CALIBRANT_(\w+)_FILE", name):
                assert setting[1].lower() in Config.model_fields
    assert set(project["secrets"]) == {file.name for file in secrets_directory.iterdir()}


@pytest.mark.parametrize(
    ("overlay", "entry_workload", "replicas"),
    [
        ("base", "calibrant", {"calibrant": 1}),
        ("cluster", "calibrant-proxy", {"calibrant": 3, "nats": 3, "calibrant-proxy": 2}),
    ],
)
def test_kustomize_workloads_define_every_mounted_volume(
    require_program, overlay, entry_workload, replicas
):
    manifests = run_command(
        require_program("kustomize"), "build", DEPLOY_DIRECTORY / "kubernetes" / overlay
    )
    objects = {
        (manifest["kind"], manifest["metadata"]["name"]): manifest
        for manifest in YAML(typ="safe").load_all(manifests)
    }
    workloads = {
        name: manifest["spec"]
        for (_, name), manifest in objects.items()
        if "replicas" in manifest.get("spec", {})
    }
    assert {name: spec["replicas"] for name, spec in workloads.items()} == replicas
    assert list(objects["Service", "calibrant"]["spec"]["selector"].values()) == [entry_workload]
    for spec in workloads.values():
        pod = spec["template"]["spec"]
        assert pod["securityContext"]["runAsNonRoot"]
        claims = [claim["metadata"] for claim in spec.get("volumeClaimTemplates", [])]
        mounted = {mount["name"] for mount in pod["containers"][0]["volumeMounts"]}
        assert mounted == {volume["name"] for volume in pod["volumes"] + claims}
        config_maps = [
            volume["configMap"]["name"] for volume in pod["volumes"] if "configMap" in volume
        ]
        assert all(("ConfigMap", name) in objects for name in config_maps)


def test_prometheus_alerts_are_delivered_and_grafana_queries_have_data(
    require_program, secrets_directory, tmp_path
):
    prometheus, alertmanager = (
        require_program("prometheus"),
        require_program("prometheus-alertmanager"),
    )
    prometheus_address, alertmanager_address = (f"127.0.0.1:{port}" for port in find_free_ports(2))
    with ExitStack() as stack:
        webhook_receiver = stack.enter_context(Receiver())
        alertmanager_receiver = stack.enter_context(Receiver())
        env = build_service_env(secrets_directory)
        server = Server(tmp_path / "data", "--webhook", webhook_receiver.url, env=env)
        stack.enter_context(server)
        showcase.create_monitors(server.http)
        webhook_receiver.wait_for_notices(1)
        exposition = server.http.get("/metrics").text
        assert not run_command(require_program("promtool"), "check", "metrics", input=exposition)

        alertmanager_config = copy_with_replacements(
            DEPLOY_DIRECTORY / "alertmanager/alertmanager.yml",
            tmp_path,
            {
                "group_wait: 30s": "group_wait: 0s",
                "- name: on-call": (
                    f"- {{name: on-call, webhook_configs: [url: '{alertmanager_receiver.url}']}}"
                ),
            },
        )
        prometheus_config = copy_with_replacements(
            DEPLOY_DIRECTORY / "prometheus/prometheus.yml",
            tmp_path,
            {
                "15s": "1s",
                "rules.yml": DEPLOY_DIRECTORY / "prometheus/rules.yml",
                "alertmanager:9093": alertmanager_address,
                "/run/secrets": secrets_directory,
                "dns_sd_configs": "static_configs",
                "names: [calibrant-metrics], type: A, port: 8000": (
                    f"targets: ['127.0.0.1:{server.port}']"
                ),
            },
        )
        alertmanager_flags = "--storage.path=alerts", "--cluster.listen-address="
        for program, config, address, *flags in (
            (alertmanager, alertmanager_config, alertmanager_address, *alertmanager_flags),
            (prometheus, prometheus_config, prometheus_address, "--storage.tsdb.path=series"),
        ):
            flags += [f"--config.file={config}", f"--web.listen-address={address}"]
            stack.enter_context(run_in_background(program, *flags, cwd=tmp_path))

        def get_notified_alerts():
            return {
                (alert["labels"]["monitor"], alert["labels"]["kind"])
                for attempt in alertmanager_receiver.attempts
                for alert in attempt.json["alerts"]
                if "/monitors/" in alert["annotations"]["runbook"]
            }

        alertmanager_receiver.wait_until(lambda: len(get_notified_alerts()) >= 4, timeout=120)
        assert get_notified_alerts() == {
            ("fall-detector", "stale_temperature"),
            ("pumps", "stale_temperature"),
            ("turbine-nox", "stale_scale"),
            ("tank-level", "coverage"),
        }

        http = stack.enter_context(
            httpx.Client(base_url=f"http://{prometheus_address}/api/v1", trust_env=False)
        )

        def query_series(expression):
            expanded = expression.replace("$monitor", ".+").replace("$__rate_interval", "1m")
            with suppress(httpx.HTTPError):
                series = http.get("/query", params={"query": expanded}).json()["data"]["result"]
                return [each for each in series if each["value"][1] != "NaN"]

        dashboard = json.loads((DEPLOY_DIRECTORY / "grafana/dashboards/calibrant.json").read_text())
        for panel in dashboard["panels"]:
            for target in panel["targets"]:
                wait_until(partial(query_series, target["expr"]), target["expr"], timeout=20)
        rules = (DEPLOY_DIRECTORY / "prometheus/rules.yml").read_text()
        assert all(query_series(name) for name in set(re.findall(r"calibrant_\w+", rules)))
        (segment_series,) = query_series('calibrant_segment_firing{monitor="pumps"}')
        assert segment_series["metric"]["source"] == showcase.INJECTION_TEXT


def test_proxy_routes_each_monitor_to_one_replica_and_fails_over(
    require_program, secrets_directory, tmp_path
):
    haproxy, nats = require_program("haproxy"), require_program("nats-server")
    proxy_port, *nats_ports = find_free_ports(7)
    client_ports, route_ports = nats_ports[:3], nats_ports[3:]
    with ExitStack() as stack:
        for node in range(3):
            directory = tmp_path / f"nats-{node}"
            directory.mkdir()
            addresses = {
                "0.0.0.0:4222": f"127.0.0.1:{client_ports[node]}",
                "0.0.0.0:6222": f"127.0.0.1:{route_ports[node]}",
                "0.0.0.0:8222": "127.0.0.1:-1",
                "/data": directory,
            }
            copy_with_replacements(DEPLOY_DIRECTORY / "cluster/nats.conf", directory, addresses)
            route_hosts = {
                f"format_route nats-{peer}": f"format_route 127.0.0.1:{route_ports[peer]}"
                for peer in range(3)
            }
            container_values = {
                ":6222": "",
                "/run/secrets": secrets_directory,
                "$(hostname)": directory.name,
            }
            program = {"exec nats-server": f"exec {nats}"}
            script = copy_with_replacements(
                DEPLOY_DIRECTORY / "cluster/start-nats",
                directory,
                route_hosts | container_values | program,
            )
            stack.enter_context(run_in_background("sh", script))

        url = copy_with_replacements(
            secrets_directory / "nats_url", tmp_path, {"nats:4222": f"127.0.0.1:{client_ports[0]}"}
        )
        environment = build_service_env(secrets_directory) | {"CALIBRANT_NATS_FILE": str(url)}
        replicas = [stack.enter_context(Server(tmp_path, env=environment)) for _ in range(3)]
        backends = {
            f"calibrant-{index}${{DOMAIN}}:8000": f"127.0.0.1:{replica.port}"
            for index, replica in enumerate(replicas)
        }
        loopback = {
            "bind :8000": f"bind 127.0.0.1:{proxy_port}",
            "resolvers dns init-addr none": "",
        }
        config = copy_with_replacements(
            DEPLOY_DIRECTORY / "cluster/haproxy.cfg", tmp_path, backends | loopback
        )
        stack.enter_context(run_in_background(haproxy, "-f", config))
        http = stack.enter_context(
            httpx.Client(
                base_url=f"http://127.0.0.1:{proxy_port}",
                headers=replicas[0].http.headers,
                timeout=60,
                trust_env=False,
            )
        )

        def is_ready():
            with suppress(httpx.HTTPError):
                return http.get("/readyz").is_success

        wait_until(is_ready, "the proxy", timeout=90)

        def fetch_request_counts():
            pattern = r'^calibrant_http_requests_total\{.*route="/v1/.* (\S+)$'
            texts = (replica.http.get("/metrics").text for replica in replicas)
            return [sum(map(float, re.findall(pattern, text, re.MULTILINE))) for text in texts]

        def post_and_count_scored(name):
            row = {"prob": 0.8, "outcome": 1}
            http.post(f"/v1/monitors/{name}/predictions?answer=true", json=row).raise_for_status()
            http.get(f"/v1/monitors/{name}/alerts").raise_for_status()
            return http.get(f"/v1/monitors/{name}").json()["counts"]["scored"]

        names, used_replicas = [f"model-{letter}" for letter in "abcdefghijkl"], set()
        for name in names:
            before = fetch_request_counts()
            assert post_and_count_scored(name) == 1
            increments = [
                new - old for new, old in zip(fetch_request_counts(), before, strict=True)
            ]
            assert sorted(increments) == [0, 0, 3]
            used_replicas.add(increments.index(3))
        assert len(used_replicas) == 3

        replicas[0].kill()
        assert [post_and_count_scored(name) for name in names] == [2] * len(names)
