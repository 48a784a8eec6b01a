"""The launcher's TCPStore server."""

import json
import socket
import struct

import pytest
from harness import IDISTRUN
from harness.jobs import UNTIL_GO, WORKERS, sh
from harness.process import TIMEOUT

VALIDATE = b"\x00\xce\xf7\x85\x3c"


def blob(data):
    return struct.pack("<Q", len(data)) + data


@pytest.fixture
def store(local):
    """A running job, and a function that connects to its store."""
    launcher = local.start(IDISTRUN, *sh(f"echo port $MASTER_PORT; {UNTIL_GO}"))
    port = int(launcher.wait_for(r"port (\d+)")[0])
    yield launcher, lambda: socket.create_connection(("127.0.0.1", port), TIMEOUT)
    local.write("go", "")
    launcher.wait()


@pytest.mark.torch
def test_a_real_client_gets_the_same_answers_as_from_pytorchs_server(local):
    answers = json.loads(local.run(IDISTRUN, WORKERS / "store_calls.py").out)
    assert answers["ours"] == answers["pytorch"]
    assert answers["ours"]["add"] == ["5", "-2", str((1 << 40) - 2), f"b'{(1 << 40) - 2}'"]
    assert answers["ours"]["blocking pop"] == "b'late'"
    assert answers["ours"].get("barrier", "None") == "None"  # older clients have no such call


def test_pytorch_2_1s_opcodes_are_one_lower(store):
    with store[1]() as client:
        client.sendall(b"\x00" + blob(b"/k") + blob(b"v") + b"\x02" + blob(b"/k"))
        assert client.makefile("rb").read(9) == blob(b"v")


def test_requests_sent_just_before_closing_are_applied(store):
    value = bytes(4 << 20)
    with store[1]() as leaving:
        # As PyTorch's client does. A socket that is closed before it is admitted is nobody's.
        leaving.sendall(VALIDATE + b"\x0dping")
        assert leaving.recv(4) == b"ping"
        leaving.sendall(b"\x01" + blob(b"/big") + blob(value) + b"\x01" + blob(b"/last") + blob(b""))
    with store[1]() as client:
        client.sendall(VALIDATE + b"\x06" + struct.pack("<Q", 1) + blob(b"/last"))
        assert client.recv(1) == b"\x00"
        # All at once, so that the replies back up.
        client.sendall((b"\x03" + blob(b"/big")) * 8)
        assert client.makefile("rb").read(8 * len(blob(value))) == blob(value) * 8


def test_an_unknown_opcode_is_named_with_the_way_out(store):
    with store[1]() as client:
        client.sendall(VALIDATE + b"\x63")
        assert client.recv(1) == b""
    store[0].wait_for("unknown opcode 99; with --store rank0")
