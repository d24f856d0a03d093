"""The answer of a run's /health route."""

import urllib.error
import urllib.request

from shardwright.trainer.monitoring import pulse
from shardwright.trainer.monitoring.endpoint import Endpoint


def test_health_fails_when_steps_have_stopped(monkeypatch):
    clock = [0]
    monkeypatch.setattr(pulse, "time", type("Time", (), {"monotonic": lambda: clock[0]}))
    beats = pulse.Pulse(limit=None)
    endpoint = Endpoint("127.0.0.1", 0, beats)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def health_after(seconds):
        clock[0] += seconds
        try:
            return direct.open(f"{endpoint.url}/health", timeout=10).read().decode()
        except urllib.error.HTTPError as error:
            return f"{error.code} {error.read().decode()}"

    try:
        assert health_after(500) == "ok\n"  # the first step may compile
        beats.beat()
        assert health_after(29) == "ok\n"
        assert health_after(2) == "503 stalled: no step for 31 s\n"
        beats.beat()
        assert health_after(300) == "ok\n"  # steps have been slow
        with beats.other_work():
            assert health_after(3000) == "ok\n"
        assert health_after(311).startswith("503")
    finally:
        endpoint.close()
