"""Real nats-server processes on free loopback ports."""

import json
import subprocess
import urllib.request
from functools import partial
from pathlib import Path

from tests.support.processes import find_free_ports, is_listening, wait_until


class NatsCluster:
    """A JetStream cluster of `node_count` nodes, or a standalone server if `node_count` is 1.

    Each node's config file, log and store are in `directory`. `extra_config` is appended to each
    config file.
    """

    def __init__(self, directory, node_count=3, extra_config="", program="nats-server"):
        self.directory = Path(directory)
        self.program = program
        self.processes = [None] * node_count
        ports = find_free_ports(3 * node_count)
        self._client_ports, self._http_ports, route_ports = ports[::3], ports[1::3], ports[2::3]
        self.urls = tuple(f"nats://127.0.0.1:{port}" for port in self._client_ports)
        self.directory.mkdir(parents=True, exist_ok=True)
        routes = ", ".join(f"nats://127.0.0.1:{port}" for port in route_ports)
        for node, route_port in enumerate(route_ports):
            cluster = f"cluster {{ name: c, listen: 127.0.0.1:{route_port}, routes: [{routes}] }}"
            (self.directory / f"n{node}.conf").write_text(
                f"server_name: n{node}\n"
                f"listen: 127.0.0.1:{self._client_ports[node]}\n"
                f"http: 127.0.0.1:{self._http_ports[node]}\n"
                f"log_file: n{node}.log\n"
                'ping_interval: "2s"\n'
                f'jetstream {{ store_dir: "n{node}", sync_interval: always }}\n'
                f"{cluster if node_count > 1 else ''}\n{extra_config}\n"
            )

    def __enter__(self):
        try:
            self.start()
            if len(self.processes) > 1:
                wait_until(self._is_formed, f"the cluster in {self.directory}")
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()

    @property
    def flags(self):
        """The arguments that connect a `calibrant` command to this cluster."""
        return "--nats", ",".join(self.urls)

    def start(self):
        """Start the nodes that are not running, and wait until all accept connections."""
        for node, process in enumerate(self.processes):
            if process is None:
                command = [self.program, "-c", f"n{node}.conf"]
                self.processes[node] = subprocess.Popen(command, cwd=self.directory)
        for node, port in enumerate(self._client_ports):
            wait_until(partial(is_listening, port), f"NATS node {node} in {self.directory}")

    def kill(self, *nodes):
        """Send SIGKILL to the nodes with these indexes, or to all if none is given."""
        for node in nodes or range(len(self.processes)):
            if process := self.processes[node]:
                process.kill()
                process.wait()
                self.processes[node] = None

    def fetch_streams(self):
        """Return each stream's details by name, as the first running node reports them."""
        node = next(node for node, process in enumerate(self.processes) if process)
        (account,) = self._fetch_status(node)["account_details"]
        return {stream["name"]: stream for stream in account["stream_detail"]}

    def find_busiest_leader(self):
        """Return the index of the node that leads the journal stream with the most appends."""
        streams = (each for name, each in self.fetch_streams().items() if name != "calibrant-notes")
        busiest = max(streams, key=lambda stream: stream["state"]["last_seq"])
        return int(busiest["cluster"]["leader"].removeprefix("n"))

    def _fetch_status(self, node):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{self._http_ports[node]}/jsz?streams=true") as reply:
            return json.load(reply)

    def _is_formed(self):
        """Whether the metadata leader lists every other node as a replica."""
        nodes = range(len(self.processes))
        groups = (self._fetch_status(node).get("meta_cluster", {}) for node in nodes)
        return any(len(group.get("replicas", ())) == len(nodes) - 1 for group in groups)
