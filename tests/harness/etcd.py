"""A real etcd, of one member on each of the given nodes."""

import shutil
import signal

from .cluster import SYSTEM_PATH


class Etcd:
    @staticmethod
    def why_unavailable():
        """Why this machine cannot run etcd, or None."""
        return None if shutil.which("etcd", path=SYSTEM_PATH) else "needs etcd (Debian: etcd-server)"

    def __init__(self, nodes, *options, scheme="http"):
        self._nodes, self._options, self._scheme = nodes, options, scheme
        self.members = {}

    def start(self, *nodes):
        """A member keeps its data from one start to the next, in its node's own /dev/shm."""
        peers = ",".join(f"{node.name}=http://{node.ipv4}:2380" for node in self._nodes)
        for node in nodes:
            url = f"{self._scheme}://{node.ipv4}:2379"
            settings = {
                "name": node.name,
                "data-dir": "/dev/shm/etcd",
                "listen-client-urls": url,
                "advertise-client-urls": url,
                "listen-peer-urls": f"http://{node.ipv4}:2380",
                "initial-advertise-peer-urls": f"http://{node.ipv4}:2380",
                "initial-cluster": peers,
                "heartbeat-interval": 50,
                "election-timeout": 500,
            }
            words = [f"--{name}={value}" for name, value in settings.items()]
            self.members[node] = node.start(shutil.which("etcd", path=SYSTEM_PATH), *words, *self._options)
        for node in nodes:
            self.members[node].wait_for("ready to serve client requests")

    def kill(self, *nodes):
        for node in nodes:
            member = self.members.pop(node)
            member.signal(signal.SIGKILL)
            member.wait(None)

    def __enter__(self):
        self.start(*self._nodes)
        return self

    def __exit__(self, *_):
        self.kill(*self.members)
