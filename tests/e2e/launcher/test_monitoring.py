"""The port for probes and metrics. Each test has a node of its own, so that its port is free."""

import re
import shutil
import subprocess

import pytest
from harness import IDISTRUN, PYTHON, ROOT, wait_until
from harness.elastic import ElasticJob
from harness.jobs import UNTIL_GO, sh
from harness.library import PACKAGE

VARIABLE = {"TORCHELASTIC_HEALTH_CHECK_PORT": 9099}
WAITING = sh(f"echo up; {UNTIL_GO}")


def get(node, path, *options, host="127.0.0.1"):
    """The status, which is 0 if nobody answers, and the body."""
    curl = node.run("curl", "-sg", "-w", "%{http_code}", *options, f"http://{host}:9099{path}", code=None)
    return int(curl.out[-3:]), curl.out[:-3]


def test_the_metrics_follow_the_job_pass_promtool_and_hold_nothing_secret(cluster):
    if not shutil.which("promtool"):
        pytest.skip("needs promtool, from Debian's package prometheus")
    (node,) = cluster.add_nodes("n1")
    script = cluster.write(
        "hidden.py",
        r"""
        import os, time, idistrun
        if os.environ["IDIST_GENERATION"] == "0":
            raise ValueError("hidden")
        for step in [41, 42]:
            idistrun.heartbeat(step, loss=0.5, **{'a"b\\': float("nan"), "x" * 60: 1, "x" * 61: 2})
        while not os.path.exists("go"):
            time.sleep(0.02)
        """,
    )
    options = ["--nproc-per-node", 2, "--max-restarts", 1, "--rdzv-id", "hidden"]
    launcher = node.start(IDISTRUN, *options, script, "hidden", env=PACKAGE | VARIABLE | {"IDIST_SECRET": "hidden"})

    def full_page():
        page = get(node, "/metrics")[1]
        return page if page.count('name="xxx') == 2 and page.count('"} 42\n') == 2 else None

    page = wait_until(full_page, "both ranks have told their numbers")
    subprocess.run(["promtool", "check", "metrics"], input=page.encode(), check=True)
    samples = dict(line.rsplit(" ", 1) for line in page.splitlines() if not line.startswith("#"))
    assert all(name.startswith("idistrun_") for name in samples) and "hidden" not in page
    expected = {
        "idistrun_workers_running": "2",
        "idistrun_restarts_total": "1",
        "idistrun_world_size": "2",
        'idistrun_interruptions_total{cause="worker_failed"}': "1",
        'idistrun_rank_step{rank="1"}': "42",
        'idistrun_rank_value{rank="0",name="loss"}': "0.5",
        r'idistrun_rank_value{rank="0",name="a\"b\\"}': "NaN",
    }
    assert expected.items() <= samples.items()
    manual = (ROOT / "docs" / "reference" / "monitoring.md").read_text()
    assert [name for name in re.findall(r"# TYPE (\w+)", page) if f"`{name}`" not in manual] == []
    cluster.write("go", "")
    launcher.wait()


def test_a_node_is_alive_from_its_start_and_ready_while_it_has_workers(cluster):
    n1, n2 = cluster.add_nodes("n1", "n2")
    job = ElasticJob(cluster, "2:2", "--health-port", 9099)
    job.start(n1)
    wait_until(lambda: get(n2, "/healthz", host="n1") == (200, "ok\n"), "n1 answers")
    assert [get(n1, path)[0] for path in ["/", "/livez?x=1", "/metrics", "/readyz", "/other"]] == [200] * 3 + [503, 404]
    assert get(n1, "/", "--head")[0] == 200 and get(n1, "/", "-X", "POST")[0] == 405
    job.start(n2)
    wait_until(lambda: get(n1, "/readyz")[0] == 200, "n1 is ready")
    job.finish("n1", "n2")


def test_idle_and_wrong_callers_keep_no_probe_out(cluster):
    (node,) = cluster.add_nodes("n1")
    launcher = node.start(IDISTRUN, *WAITING, env=VARIABLE)
    launcher.wait_for("^up")
    callers = """
        import socket, urllib.request
        idle = [socket.create_connection(("127.0.0.1", 9099)) for _ in range(100)]
        idle[-1].sendall(b"GET /" + b"x" * 20000)
        idle[-2].sendall(bytes(range(256)))
        print(urllib.request.urlopen("http://127.0.0.1:9099/").status)
        """
    assert node.run(PYTHON, cluster.write("callers.py", callers)).out == "200\n"
    cluster.write("go", "")
    assert launcher.wait().err == ""


def test_the_port_is_open_only_where_it_is_asked_for_and_the_job_goes_on_without_it(cluster):
    n1, n2 = cluster.add_nodes("n1", "n2")
    plain = n1.start(IDISTRUN, *WAITING)
    plain.wait_for("^up")
    assert get(n1, "/")[0] == 0
    private = n1.start(IDISTRUN, "--health-port", "127.0.0.1:9099", *WAITING)
    private.wait_for("^up")
    assert (get(n1, "/")[0], get(n2, "/", host="n1")[0]) == (200, 0)
    assert "cannot listen on port 9099: Address already in use" in n1.run(IDISTRUN, "true", env=VARIABLE).err
    assert "PORT http: expected a port" in n2.run(IDISTRUN, "true", env=dict.fromkeys(VARIABLE, "http")).err
    cluster.write("go", "")
    plain.wait()
    private.wait()
