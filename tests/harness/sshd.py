"""A real sshd on each of a cluster's nodes, with throwaway keys. The account's own ~/.ssh plays no part."""

import os
import shutil

import pytest

from .cluster import SYSTEM_PATH
from .process import wait_until


class Sshd:
    @staticmethod
    def why_unavailable():
        """Why this machine cannot run sshd, or None."""
        for program in ["ssh", "sshd", "ssh-keygen"]:
            if not shutil.which(program, path=SYSTEM_PATH):
                return f"needs OpenSSH's '{program}'"
        return None if os.geteuid() == 0 else "sshd needs root"

    def __init__(self, cluster):
        """Servers listen on ports 22 and 2222. An `ssh` that knows the keys comes first on the cluster's PATH."""
        if reason := self.why_unavailable():
            pytest.skip(reason)
        self._cluster = cluster
        self._daemons = []
        self.state = state = cluster.folder / "ssh"
        variables = " ".join(f"{name}={value}" for name, value in cluster.environment.items() if name != "PATH")
        cluster.write(
            "ssh/server",
            f"""
            Port 22
            Port 2222
            HostKey {state}/host
            AuthorizedKeysFile {state}/user.pub
            PermitRootLogin prohibit-password
            PasswordAuthentication no
            KbdInteractiveAuthentication no
            UsePAM no
            StrictModes no
            PidFile none
            SetEnv {variables}
            """,
        )
        cluster.write(
            "ssh/client",
            f"""
            IdentityFile {state}/user
            IdentitiesOnly yes
            UserKnownHostsFile {state}/known_hosts
            GlobalKnownHostsFile /dev/null
            KexAlgorithms curve25519-sha256
            """,
        )
        real = shutil.which("ssh", path=SYSTEM_PATH)
        cluster.write("ssh/bin/ssh", f'#!/bin/sh\nexec {real} -F {state}/client "$@"\n', mode=0o755)
        cluster.environment["PATH"] = f"{state}/bin:{cluster.environment['PATH']}"

    def __enter__(self):
        cluster, state = self._cluster, self.state
        for name in "host", "user":
            cluster.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", state / name)
        cluster.write("ssh/known_hosts", f"* {(state / 'host.pub').read_text()}")
        for node in cluster.nodes:
            node.namespaces.configure("mount -t tmpfs run /run; mkdir /run/sshd")
            self._daemons.append(node.start(shutil.which("sshd", path=SYSTEM_PATH), "-D", "-e", "-f", state / "server"))
        for daemon in self._daemons:
            daemon.wait_for(r"Server listening on 0\.0\.0\.0", 2)
        return self

    def wait_until_idle(self):
        """Until nothing runs but the servers."""
        servers = {daemon.pid for daemon in self._daemons}
        wait_until(lambda: set(self._cluster.processes()) <= servers, "only sshd is left")

    def __exit__(self, *_):
        # A login whose link is down would else stay for hours.
        for node in self._cluster.nodes:
            node.reconnect()
            node.namespaces.configure("ss --kill state connected >/dev/null 2>&1 || true")
        for daemon in self._daemons:
            daemon.signal()
            daemon.wait(None)
