"""A read-only HTTP endpoint: /health, /status (JSON) and /metrics (Prometheus)."""

import json
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from shardwright.errors import ShardwrightError
from shardwright.trainer.monitoring.pulse import Pulse

_GAUGES = {
    "step": "The last step taken",
    "steps": "Steps in the whole run",
    "loss": "Of the last logged step",
    "samples_per_second": "Over recent steps",
    "seconds_left": "At the recent rate",
}


class Endpoint(Collector):
    """Serves `status`, which the trainer replaces as a whole."""

    def __init__(self, host: str, port: int, pulse: Pulse) -> None:
        self.status: dict[str, Any] = {"ranks": []}
        endpoint = self  # for the handler, which has a `self` of its own
        registry = CollectorRegistry()
        registry.register(self)

        class Handler(BaseHTTPRequestHandler):
            timeout = 10

            def do_GET(self) -> None:
                pages = {
                    "/health": ("text/plain", lambda: b"ok\n"),
                    "/status": ("application/json", lambda: json.dumps(endpoint.status).encode()),
                    "/metrics": ("text/plain; version=0.0.4", lambda: generate_latest(registry)),
                }
                path, _, _ = self.path.partition("?")
                if path not in pages:
                    self.send_error(404, "Try /health, /status or /metrics")
                    return
                content_type, render = pages[path]
                body = render()
                status = 200
                if path == "/health" and (seconds := pulse.stalled_for()):
                    status = 503
                    body = f"stalled: no step for {seconds:.0f} s\n".encode()
                self.send_response(status)
                self.send_header("Content-Type", content_type)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, format: str, *args: Any) -> None: ...

        try:
            self._server = ThreadingHTTPServer((host, port), Handler)
        except OSError as error:
            raise ShardwrightError(
                f"watch.port: cannot listen on {host}:{port}: {error.strerror}"
            ) from None
        self.url = f"http://{host}:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def collect(self) -> Iterator[Metric]:
        status = self.status
        for name, meaning in _GAUGES.items():
            if name in status:
                yield GaugeMetricFamily(f"shardwright_{name}", meaning, status[name])
        memory = GaugeMetricFamily("shardwright_rss_bytes", "Resident memory", labels=["rank"])
        phases = CounterMetricFamily(
            "shardwright_phase_seconds", "Time spent", labels=["rank", "phase"]
        )
        for rank, rank_status in enumerate(status["ranks"]):
            memory.add_metric([str(rank)], rank_status["rss_bytes"])
            for phase, seconds in rank_status["phase_seconds"].items():
                phases.add_metric([str(rank), phase], seconds)
        yield memory
        yield phases

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
