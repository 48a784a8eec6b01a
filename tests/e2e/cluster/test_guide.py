"""The guide's commands run and print what it shows, and the manual's links lead somewhere."""

import contextlib
import re
import subprocess

import pytest
from harness import ROOT
from harness.frameworks import frameworks_python
from harness.library import PACKAGE
from harness.manual import blocks_of, prose_of, replay, steps_of
from harness.slurm import Slurm
from harness.sshd import Sshd

GUIDE = sorted((ROOT / "docs" / "guide").glob("*.md"))
MANUAL = [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")]
FILES = [block for page in GUIDE for block in blocks_of(page) if "title" in block.attributes]

# A page gets a service if one of its commands matches.
SERVICES = {Sshd: r" (-H|--hostfile) ", Slurm: r"\b(sbatch|salloc|srun)\b"}


def sessions_of(page):
    return [steps_of(block) for block in blocks_of(page) if block.language == "console"]


@pytest.mark.torch
@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[pytest.mark.peers] * (page.stem == "trainer")) for page in GUIDE if sessions_of(page)],
    ids=lambda page: page.stem,
)
def test_a_page_of_the_guide_shows_what_its_commands_print(cluster, page):
    cluster.environment |= {name: str(value) for name, value in PACKAGE.items()}
    if page.stem == "trainer":
        cluster.environment["PYTHON_EXEC"] = frameworks_python()
    sessions = sessions_of(page)
    steps = [step for session in sessions for step in session]
    nodes = cluster.add_nodes(*sorted({"n1", "n2"} | {step.terminal for step in steps}))
    for file in FILES:
        cluster.write(file.attributes["title"], file.text)
    with contextlib.ExitStack() as services:
        for service, pattern in SERVICES.items():
            if any(re.search(pattern, step.typed) for step in steps):
                services.enter_context(service(cluster))
        replay(sessions, {node.name: node for node in nodes})
    cluster.wait_until_empty()


@pytest.mark.parametrize("page", GUIDE, ids=lambda page: page.stem)
def test_every_block_of_the_guide_is_run_here_or_by_a_named_test(page):
    tests = {
        name for file in (ROOT / "tests").rglob("*.py") for name in re.findall(r"def (test_\w+)", file.read_text())
    }
    assert not re.search(r"\n\n {4}\S", prose_of(page)), "an indented block cannot say how it is tested"
    for block in blocks_of(page):
        assert block.language == "console" or "title" in block.attributes or block.attributes.get("test") in tests, (
            block
        )


def test_the_guide_shows_the_tutorials_files_as_they_are():
    shown = {file.attributes["title"]: file.text for file in FILES}
    for name in ["distributed.cpp", "CMakeLists.txt"]:
        assert shown[name] == (ROOT / "docs" / "examples" / "tutorial" / name).read_text()


def anchors_of(page):
    headings = [re.sub(r"\]\(.*?\)", "", text) for text in re.findall(r"(?m)^#+ (.*)", prose_of(page))]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, start):
    path, _, anchor = link.partition("#")
    target = start.parent / path if path else start
    return target.exists() and (not anchor or anchor in anchors_of(target))


def test_the_manuals_links_lead_somewhere():
    links = [(page, link) for page in MANUAL for link in re.findall(r"\]\(([^):]+)\)", prose_of(page))]
    assert len(links) > 100
    assert [(page, link) for page, link in links if not leads_somewhere(link, page)] == []


def test_the_index_lists_every_page():
    index = ROOT / "docs" / "README.md"
    listed = {(index.parent / link).resolve() for link in re.findall(r"\]\(([^)#]+)", index.read_text())}
    assert set((ROOT / "docs").glob("*/*.md")) <= listed


def test_the_pages_that_the_source_names_exist():
    folders = [".ci", "apps", "docs/examples", "launcher", "rendezvous", "runtime", "scripts", "tests"]
    search = ["grep", "-rIohE", r"\bdocs/[[:alnum:]/_-]+\.[[:alpha:]]+(#[[:alnum:]_-]+)?", *folders]
    named = set(subprocess.run(search, cwd=ROOT, capture_output=True, text=True, check=True).stdout.split())
    assert [path for path in named if not leads_somewhere(path, ROOT / "README.md")] == []
