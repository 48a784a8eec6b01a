import pytest
from harness import PYTHON, Sandbox


def test_a_process_left_in_a_new_session_is_reported_and_ended(tmp_path):
    with pytest.raises(AssertionError, match=r"leaked processes: .*sleep 1000"), Sandbox(tmp_path) as sandbox:
        sandbox.run("sh", "-c", "mkfifo up; setsid sh -c 'echo >up; sleep 1000; :' >/dev/null 2>&1 & read x <up")
    assert not sandbox.processes()


def test_a_process_is_found_in_the_middle_of_an_exec(local):
    local.write("again", "#!/bin/sh\nexec ./again\n", 0o755)
    process = local.start("./again")
    assert all(process.pid in local.processes() for _ in range(200))
    process.signal()
    process.wait(-15)


def test_nodes_have_their_own_names_and_reach_only_each_other(cluster):
    n1, n2 = cluster.add_nodes("n1", "n2")
    serve = "import socket; s = socket.create_server(('', 9)); print('up', flush=True); print(s.accept()[1][0])"
    server = n1.start(PYTHON, "-c", serve)
    server.wait_for("up")
    n2.run(PYTHON, "-c", "import socket; socket.create_connection(('n1', 9))")
    assert server.wait().out.split() == ["up", n2.ipv4]
    assert n2.run("hostname").out == "n2\n"
    assert "default" not in n2.run("ip", "route").out
