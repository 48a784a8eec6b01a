import gzip
import json
import os
import re
import signal
from html.parser import HTMLParser

import pytest
from harness import IDISTRUN
from harness.elastic import ElasticJob
from harness.jobs import SAMPLES, read_events, sh, start_job, wait_all
from harness.library import PACKAGE

SAMPLE = (SAMPLES / "events-v1.jsonl").read_bytes()
MARKUP = "</pre></td><script>alert(1)</script><img src=x onerror=alert(2)> &amp; \"a\" 'b' <!--"


class Page(HTMLParser):
    """What a browser would make of it. Fails on anything that could run, or be fetched."""

    TAGS = "a b bdi dd details div dl dt h1 h2 h3 html i li main meta nav p pre samp section small span style summary"
    TAGS += " table tbody td th thead title tr ul"
    ATTRIBUTES = "charset class colspan content data-name href http-equiv id lang name open style tabindex title"

    def __init__(self, process):
        super().__init__()
        self.elements, self._pieces = [], []
        self.feed(process.stdout.decode())
        self.close()
        self.text = " ".join(" ".join(self._pieces).split())
        assert not re.search(r"url\(|@import", self.text)
        targets = {"#" + element["id"] for element in self.elements if "id" in element}
        assert {element["href"] for element in self.elements if "href" in element} <= targets

    def handle_starttag(self, tag, attrs):
        assert tag in self.TAGS.split() and {name for name, _ in attrs} <= set(self.ATTRIBUTES.split())
        self.elements.append(dict(attrs))

    def handle_data(self, data):
        self._pieces.append(data)

    def titles(self, style):
        return [each["title"] for each in self.elements if each.get("class") == style and "title" in each]


def report(sandbox, *logs, **options):
    return Page(sandbox.run(IDISTRUN, "--report", *logs, **options))


def test_the_stored_sample_opens_from_a_file_or_a_pipe(local):
    page = report(local, SAMPLES / "events-v1.jsonl")
    assert "sh Stopped, code 143 Launched 2026-12-25 09:20:14 UTC with run id sample" in page.text
    assert "root cause: the launcher on n1 received SIGTERM" in page.text
    assert "Duration 33 ms Time lost to restarts 21 ms 65.4% Restarts 1" in page.text
    assert page.titles("mark failure") == ["+3 ms: rank 0 on n1 (pid 29915) exited with code 3"] * 2
    assert Page(local.run(*sh(f"cat {SAMPLES}/events-v1.jsonl | {IDISTRUN} --report -"))).text == page.text


def test_a_real_job_shows_its_restart_and_its_workers_text_as_text(cluster):
    program = cluster.write('<b>&"x.sh', '#!/bin/sh\n[ $RANK = 1 ] || exec sleep 1000\necho "$1" >&2; exit 3', 0o755)
    options = ["--max-restarts", 1, "--rdzv-id", MARKUP, "--events", "events", f"./{program.name}", MARKUP]
    wait_all(start_job(cluster.add_nodes("n1", "n2"), *options), 3)
    page = report(cluster, "events")
    assert '<b>&"x.sh Failed, code 3' in page.text and f"with run id {MARKUP}" in page.text
    assert len(re.findall(rf"rank 1 on n2 \(pid \d+\) exited with code 3 {re.escape(MARKUP)}", page.text)) == 2
    assert "Restarts 1 Nodes 2 Ranks 2" in page.text and "These logs" not in page.text
    assert re.search(r"n1 0 1 2 .* n2 2 1 2 ", page.text)


def test_the_page_counts_the_steps_that_a_restart_does_again(local):
    script = """
        import os, idistrun
        is_first = os.environ["IDIST_GENERATION"] == "0"
        for step in range(1, 9) if is_first else range(6, 11):
            idistrun.heartbeat(step)
        is_first and os.kill(os.getpid(), 9)
        """
    local.run(IDISTRUN, "--max-restarts", 1, "--events", "events", local.write("a.py", script), env=PACKAGE)
    assert re.search(r"Useful time [\d.]+% .* Steps done again 3 of 13 ", report(local, "events").text)


def test_an_elastic_job_is_put_together_from_its_nodes_logs_while_it_runs_and_after(cluster):
    job = ElasticJob(cluster, "2:3", "--node-timeout", 600)
    job.start(*cluster.add_nodes("n1", "n2", "n3"))
    job.wait_for_nodes("n1", "n2", "n3")
    os.kill(job["n1"].pid, signal.SIGKILL)
    job.wait_for_nodes("n2", "n3")
    alone = report(cluster, "events.n2")
    assert (
        "No verdict" in alone.text and "These logs cover 1 of the 3 nodes" in alone.text and "n1 no log" in alone.text
    )
    job.finish("n2", "n3")
    job["n1"].wait(None)

    page = report(cluster, "events.n3", "events.n1", "events.n2")
    assert "Succeeded" in page.text and "These logs" not in page.text
    assert re.search(r"Restarts 0 Regroupings \d Nodes 2.3 ", page.text)
    assert [title for title in page.titles("name") if title.startswith("n")] == ["n1", "n2", "n3"]
    assert "n1, the coordinator, was lost" in page.titles("mark lost")[-1]


def test_each_job_of_a_file_has_its_own_section_and_the_newest_is_first(local):
    for code in [3, 0]:
        local.run(IDISTRUN, "--events", "events", "--rdzv-id", "same", *sh(f"exit {code}"), code=code)
    local.run(IDISTRUN, "--events", "events", "./absent", code=127)
    text = report(local, "events").text
    assert "3 jobs" in text
    assert re.findall(r"(Succeeded|code \d+) Launched", text) == ["code 127", "Succeeded", "code 3"]


def test_what_cannot_be_used_is_named_and_the_rest_is_shown(local):
    lines = SAMPLE.splitlines(keepends=True)
    launch = read_events(SAMPLES / "events-v1.jsonl")[0]
    strange = [launch | {"event": "dance"}, launch | {"version": 2}, launch | {"time": "noon"}, [1]]
    strange.append(launch | {"event": "exit", "generation": 9, "rank": 0})
    middle = b"".join(json.dumps(event).encode() + b"\r\n" for event in strange)
    cut_and_joined = lines[1][:40] + lines[2]
    (local.folder / "events").write_bytes(lines[0] + middle + cut_and_joined + b"".join(lines[3:])[:-30])
    local.write("empty", "")
    process = local.run(IDISTRUN, "--report", "events", "empty")
    notes = [line.removeprefix("idistrun: ") for line in process.err.splitlines()]
    assert notes == [
        "events ends in the middle of a line, which is left out",
        "events: left out 3 lines that could not be read, from line 4",
        "events: left out 1 event of format version 2, which a newer idistrun can show",
        "events: left out 1 event of workers whose generation's start is missing",
        "events: left out 1 event of a kind that this idistrun does not know",
        "empty has no events",
    ]
    text = Page(process).text
    assert all(note in text for note in notes) and "No verdict" in text and "Time lost to restarts 21 ms" in text


@pytest.mark.parametrize(
    ("content", "words", "message"),
    [
        (b"\n", "", "events has no events; a job writes them if it is started with --events"),
        (b'{"loss": 0.5}\nepoch 1\n', "", "events is not an event log"),
        (gzip.compress(SAMPLE, mtime=0), "", "events is not an event log"),
        (SAMPLE.replace(b'"version":1', b'"version":2'), "", "format version 2, and this idistrun reads version 1"),
        (SAMPLE, "/dev/zero", "/dev/zero is not an event log"),
        (SAMPLE, "page.html", "cannot read page.html: No such file"),
        (SAMPLE, "tmp", "cannot read tmp: Is a directory; name the logs in it"),
        (SAMPLE, "--nnodes=2 true", "--nnodes does not go with --report"),
        (SAMPLE, "--report=", "--report needs an event log"),
    ],
    ids=["empty", "foreign", "compressed", "newer", "endless", "absent", "folder", "job", "unnamed"],
)
def test_a_useless_log_is_one_line_and_exit_2(local, content, words, message):
    (local.folder / "events").write_bytes(content)
    process = local.run(IDISTRUN, "--report", "events", *words.split(), code=2)
    assert message in process.err and process.err.count("\n") == 1 and not process.out


@pytest.mark.parametrize("nodes", [1, 2], ids=["running", "waiting"])
def test_a_job_that_reached_its_time_limit_shows_as_stopped(cluster, nodes):
    (node,) = cluster.add_nodes("n1")
    options = ["--events", "events", "--time-limit", 0.5, "--nnodes", nodes, "--master-addr", "n1"]
    node.run(IDISTRUN, *options, "sleep", 1000, code=124)
    assert read_events(cluster.folder / "events")[-1]["cause"]["kind"] == "stopped"
    assert "Stopped, code 124" in report(node, "events").text
