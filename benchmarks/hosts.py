"""Two hosts on this machine: network namespaces joined by a veth pair. Needs root and iproute2."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

LINK = "link0"


class Host(NamedTuple):
    name: str
    address: str

    def command(self, *words: object) -> list[str]:
        """A command line that runs `words` there, under the host's own name."""
        named = ["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', self.name]
        inside = ["env", f"GLOO_SOCKET_IFNAME={LINK}", *map(str, words)]
        return ["ip", "netns", "exec", self.name, *named, *inside]


def _run(line: str) -> None:
    subprocess.run(line.split(), check=True, capture_output=True)


@contextmanager
def two_hosts(megabits: int | None = None) -> Iterator[list[Host]]:
    """With `megabits`, the link carries no more in each direction."""
    hosts = [Host(f"sw{os.getpid()}-{number}", f"10.77.0.{number}") for number in (1, 2)]
    try:
        for host in hosts:
            _run(f"ip netns add {host.name}")
        _run(
            f"ip link add {LINK} netns {hosts[0].name} type veth peer {LINK} netns {hosts[1].name}"
        )
        for name, address in hosts:
            _run(f"ip -n {name} addr add {address}/24 dev {LINK}")
            for device in (LINK, "lo"):
                _run(f"ip -n {name} link set {device} up")
            if megabits:
                limit = f"tbf rate {megabits}mbit burst 128kb latency 200ms"
                _run(f"tc -n {name} qdisc add dev {LINK} root {limit}")
        yield hosts
    finally:
        for host in hosts:
            subprocess.run(["ip", "netns", "delete", host.name], capture_output=True)
