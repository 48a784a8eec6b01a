"""Nodes made of network, UTS and mount namespaces, joined by a bridge that has no way out."""

import functools
import os
import shutil
import subprocess

from .sandbox import Sandbox

SYSTEM_PATH = os.environ["PATH"] + ":/usr/sbin:/sbin"
AS_ROOT = [] if os.geteuid() == 0 else ["--map-root-user"]


class Namespaces:
    """Held open by a process that ends when the test's process does."""

    def __init__(self, unshare):
        command = [*unshare, "--net", "--uts", "--mount", "sh", "-c", "echo ready; exec cat"]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holder.stdout.readline() == b"ready\n", f"{command} failed"
        self.pid = self._holder.pid
        user = ["--user", "--preserve-credentials"] if AS_ROOT else []
        self.enter = ["nsenter", "--target", str(self.pid), *user, "--net", "--uts", "--mount"]

    def configure(self, script, *arguments):
        command = [*self.enter, "sh", "-ec", script, "sh", *map(str, arguments)]
        subprocess.run(command, check=True, env={"PATH": SYSTEM_PATH})

    def close(self):
        self._holder.communicate()


class Node:
    def __init__(self, cluster, name, number, ipv4, ipv6):
        self.name = name
        self.ipv4 = f"10.77.0.{number}" if ipv4 else None
        self.ipv6 = f"fd77::{number}" if ipv6 else None
        self._cluster = cluster
        self._hosts = cluster.folder / f".hosts-{name}"
        self._hosts.touch()
        self.namespaces = Namespaces([*cluster.switch.enter, "unshare"])
        cluster.switch.configure(
            'ip link add "$1" type veth peer name eth0 netns "$2"; ip link set "$1" master switch up',
            f"link{number}",
            self.namespaces.pid,
        )
        self.namespaces.configure(
            """
            hostname "$1"
            mount --bind "$2" /etc/hosts
            mount -t tmpfs shm /dev/shm
            [ ! -e /etc/nsswitch.conf ] || mount --bind "$3" /etc/nsswitch.conf
            [ -n "$5" ] || [ ! -d /proc/sys/net/ipv6 ] || echo 1 > /proc/sys/net/ipv6/conf/all/disable_ipv6
            ip link set lo up
            ip link set eth0 up
            [ -z "$4" ] || ip address add "$4/24" dev eth0
            [ -z "$5" ] || ip address add "$5/64" dev eth0 nodad
            """,
            name,
            self._hosts,
            cluster.name_service,
            self.ipv4 or "",
            self.ipv6 or "",
        )

    def set_hosts(self, *lines):
        """Replaces /etc/hosts, in place, since the mount is on the file."""
        self._hosts.write_text("".join(f"{line}\n" for line in ["127.0.0.1 localhost", *lines]))

    def start(self, *argv, **options):
        return self._cluster.start(*self.namespaces.enter, f"--wd={self._cluster.folder}", *argv, **options)

    def run(self, *argv, code=0, **options):
        return self.start(*argv, **options).wait(code)

    def cut_off(self):
        """Drops every packet to and from this node, telling nobody."""
        self._cluster.switch.configure('ip link set "$1" nomaster', self._link)

    def limit_rate(self, rate):
        """Lets this node send no faster than `rate`, such as "1gbit"."""
        self.namespaces.configure('tc qdisc add dev eth0 root tbf rate "$1" burst 128kb latency 5ms', rate)

    def wall_off(self):
        """Has a firewall answer every packet to this node with a reset."""
        self.namespaces.configure(
            'nft "$1"',
            "add table inet wall; add chain inet wall in { type filter hook input priority 0; }; "
            "add rule inet wall in iifname eth0 meta l4proto tcp reject with tcp reset",
        )

    def take_down_wall(self):
        self.namespaces.configure("nft delete table inet wall")

    def reconnect(self):
        self._cluster.switch.configure('ip link set "$1" master switch', self._link)

    @property
    def _link(self):
        return f"link{self._cluster.nodes.index(self) + 1}"


class Cluster(Sandbox):
    @staticmethod
    @functools.cache
    def why_unavailable():
        """Why this machine cannot make nodes, or None."""
        for program in ["unshare", "nsenter", "ip", "hostname", "mount"]:
            if not shutil.which(program, path=SYSTEM_PATH):
                return f"nodes need the program '{program}'"
        probe = ["unshare", *AS_ROOT, "--net", "--uts", "--mount", "ip", "link", "add", "probe", "type", "bridge"]
        result = subprocess.run(probe, capture_output=True, text=True, env={"PATH": SYSTEM_PATH})
        return f"cannot make namespaces: {result.stderr.strip()}" if result.returncode else None

    def __init__(self, folder):
        super().__init__(folder)
        self.nodes = []
        self.name_service = self.write(".nsswitch.conf", "passwd: files\ngroup: files\nhosts: files\n")
        self.switch = Namespaces(["unshare", *AS_ROOT])
        self.switch.configure("ip link add switch type bridge mcast_snooping 0; ip link set switch up")

    def add_nodes(self, *names, ipv4=True, ipv6=False):
        """Adds nodes, and resets every node's /etc/hosts to the true addresses of all."""
        for name in names:
            self.nodes.append(Node(self, name, len(self.nodes) + 1, ipv4, ipv6))
        lines = [f"{address} {node.name}" for node in self.nodes for address in (node.ipv4, node.ipv6) if address]
        for node in self.nodes:
            node.set_hosts(*lines)
        return self.nodes[-len(names) :]

    def remote_shell(self):
        """A program that, like rsh, runs a command on the node that its first argument names."""
        cases = "".join(f"{node.name}) pid={node.namespaces.pid} ;; " for node in self.nodes)
        enter = 'exec nsenter --target "$pid" --net --uts --mount sh -c "$*"'
        return self.write("remote-shell", f"#!/bin/sh\ncase $1 in {cases}esac\nshift\n{enter}\n", mode=0o755)

    def __exit__(self, *failure):
        try:
            super().__exit__(*failure)
        finally:
            for namespaces in [*(node.namespaces for node in self.nodes), self.switch]:
                namespaces.close()
