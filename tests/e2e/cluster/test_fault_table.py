"""A part of the table that scripts/score-blame runs whole: the faults that no other test has, and that need PyTorch."""

import re

import pytest
from blame import trial
from blame.table import FAULTS
from harness.jobs import verdict_of, wait_all

CHOSEN = re.compile(
    r"Python-(own_excepthook|caught_with|full_disk|other_model|shared_failure|fewer_batches|exit_before|stuck_stage"
    r"|stuck_before_setting|stuck_loader|stuck_spawned|stray_asynchronous|barrier_in|timeout_of_monitored)"
    r"|C\+\+-(stray_call|quick_exit|stuck_stage|timeout)"
)


@pytest.mark.torch
@pytest.mark.parametrize("fault", [each for each in FAULTS if CHOSEN.match(each.id)], ids=lambda fault: fault.id)
def test_every_node_blames_the_culprit_and_shows_why(cluster, fault):
    job = wait_all(trial.start(cluster, "idistrun", fault), None)
    verdict = verdict_of(*job)
    assert verdict.startswith(f"idistrun: root cause: rank {fault.culprit} on n{1 + fault.culprit // 2} "), verdict
    assert re.search(fault.shown, verdict), verdict
    assert job[0].code == job[1].code != 0
