"""The places of C++ code in --stacks. On nodes of their own, where no other test's jobs can be seen."""

import json
import shutil
import subprocess

import pytest
from harness import IDISTRUN, ROOT, wait_until

LOADER = """
    #include <chrono>
    #include <cstdio>
    #include <thread>
    static inline void wait_for_disk() {
      std::this_thread::sleep_for(std::chrono::hours(1));
    }
    void load_batch() {
      std::puts("loading"), std::fflush(stdout);
      wait_for_disk();
      std::puts("loaded");
    }
"""
MAIN = """
    void load_batch();
    int main() {
      load_batch();
    }
"""
PLACES = [("wait_for_disk", "loader.cpp", 5), ("load_batch", "loader.cpp", 9), ("main", "train.cpp", 3)]


@pytest.fixture(scope="module")
def agent_link(tmp_path_factory):
    """The part of the library that tells a stack, which needs no LibTorch."""
    made = tmp_path_factory.mktemp("link") / "agent_link.o"
    includes = [f"-I{ROOT}", f"-I{ROOT}/runtime/include"]
    source = ROOT / "runtime/supervision/agent_link.cpp"
    subprocess.run(["g++", "-std=c++20", "-fPIC", *includes, "-c", source, "-o", made], check=True)
    return made


@pytest.fixture
def start(cluster, agent_link):
    """Builds a program by a shell command, and starts it. The launcher finds `tool` as addr2line."""
    node = cluster.add_nodes("n1")[0]
    jobs = []

    def build_and_start(recipe, tool='exec addr2line "$@"'):
        cluster.write("loader.cpp", LOADER)
        cluster.write("train.cpp", MAIN)
        cluster.run("sh", "-ec", recipe, env={"LINK": f"train.cpp {agent_link} -pthread -o train"})
        wrapper = f"#!/bin/sh\nPATH={cluster.environment['PATH']}\ncd {cluster.folder}\n{tool}\n"
        tools = cluster.write("tools/llvm-addr2line", wrapper, mode=0o755).parent
        jobs.append(node.start(IDISTRUN, "./train", env={"PATH": f"{tools}:{cluster.environment['PATH']}"}))
        jobs[0].wait_for("loading")
        return node

    yield build_and_start
    for job in jobs:
        job.signal()
        job.wait(143)


def frames_of(node):
    return json.loads(node.run(IDISTRUN, "--stacks", "--json").out)["stacks"][0]["frames"]


def wait_for_lines(node):
    def own_frames():
        frames = [frame for frame in frames_of(node) if frame.get("source_file", "").endswith(".cpp")]
        return any(frame["function"] == "wait_for_disk" for frame in frames) and frames

    frames = wait_until(own_frames, "the lines are found")
    places = [(each["function"], each["source_file"].rpartition("/")[2], each["source_line"]) for each in frames]
    assert places == PLACES
    return frames


@pytest.mark.parametrize(
    "recipe",
    [
        "g++ -O0 -gdwarf-4 -no-pie loader.cpp $LINK",
        "g++ -O2 -gdwarf-5 -gz -pie -fPIE loader.cpp $LINK",
        "g++ -O2 -g -shared -fPIC loader.cpp -o libloader.so; g++ -g $LINK ./libloader.so",
    ],
    ids=["plain", "inlined and compressed", "shared"],
)
def test_debug_information_gives_each_call_its_line(cluster, start, recipe):
    node = start(recipe)
    main = wait_for_lines(node)[-1]
    assert (main["file"], "line" in main, main["offset"] > 0) == (f"{cluster.folder}/train", False, True)
    assert f"    load_batch ({cluster.folder}/loader.cpp:9)\n" in node.run(IDISTRUN, "--stacks").out


def test_the_lines_are_those_of_the_running_program_after_a_rebuild(cluster, start):
    node = start("g++ -O2 -g loader.cpp $LINK")
    (cluster.folder / "train").unlink()
    shutil.copy("/bin/true", cluster.folder / "train")
    wait_for_lines(node)


def test_the_second_tool_is_tried_when_the_first_finds_nothing(start):
    wait_for_lines(start("g++ -O2 -g loader.cpp $LINK", "exit 1"))


def test_slow_lines_cost_no_names_and_come_with_a_later_answer(cluster, start):
    slow = 'echo >> runs; until [ -e go ]; do sleep 0.02; done; exec addr2line "$@"'
    node = start("g++ -O2 -g loader.cpp $LINK", slow)
    for _ in range(2):
        named = wait_until(lambda: [frame for frame in frames_of(node) if frame["function"] == "main"], "it has names")
        assert "source_line" not in named[0]
    assert wait_until((cluster.folder / "runs").exists, "it runs") and (cluster.folder / "runs").read_text() == "\n"
    cluster.write("go", "")
    wait_for_lines(node)


def test_a_lookup_that_never_ends_goes_with_the_job(cluster, start):
    node = start("g++ -g loader.cpp $LINK", "touch begun; exec sleep 1000")
    wait_until(lambda: frames_of(node) and (cluster.folder / "begun").exists(), "the lookup has begun")
