"""A MinIO server on loopback, for the tests and the soak. `minio` must be on the PATH."""

import os
import signal
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

BUCKET = "bucket"
SECRET = "a-secret-of-the-test"


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port: int = probe.getsockname()[1]
    return port


class ObjectStore:
    """A client with `environment` talks to this server, and asks no other host for anything."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._address = f"127.0.0.1:{_free_port()}"
        self._process: subprocess.Popen[bytes] | None = None
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://{self._address}",
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "no_proxy": "127.0.0.1",
        }
        (folder / "data" / BUCKET).mkdir(parents=True)

    def start(self) -> None:
        settings = {"MINIO_ROOT_USER": "tester", "MINIO_ROOT_PASSWORD": SECRET}
        settings |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "HOME": str(self._folder)}
        self._process = subprocess.Popen(
            ["minio", "server", "--quiet", f"--address={self._address}", self._folder / "data"],
            env=os.environ | settings,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for _ in range(600):
            try:
                direct.open(f"http://{self._address}/minio/health/cluster", timeout=5).close()
                return
            except OSError:
                assert self._process.poll() is None, "MinIO has exited"
                time.sleep(0.1)
        raise TimeoutError("MinIO did not start")

    def freeze(self) -> None:
        """It then takes connections, and answers none."""
        assert self._process
        self._process.send_signal(signal.SIGSTOP)

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
