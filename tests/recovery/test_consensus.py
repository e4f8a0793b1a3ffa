"""Votes among processes, with the devices' all-gather replaced by one between threads."""

import itertools
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from jaxlm.recovery import consensus
from jaxlm.recovery.consensus import Consensus, Vote
from tests.threaded_cluster import on_each_process


@pytest.fixture
def poll(monkeypatch):
    """Call it with each process's step times and `vote(process, step)`. Gives 40 steps' results, and the votes."""
    own = threading.local()

    def all_gather(mesh, rows):
        own.votes += 1
        return np.array(consensus.all_gather_object(rows["device"].tolist()))

    monkeypatch.setattr(consensus, "all_gather_object", None, raising=False)
    monkeypatch.setattr(consensus, "_all_gather", all_gather)
    monkeypatch.setattr(consensus, "time", SimpleNamespace(monotonic=lambda: own.now))

    def run(step_seconds, vote, skipped=()):
        def process(index):
            voter, results, own.votes = Consensus(SimpleNamespace(local_devices=["device"])), [], 0
            for step, own.now in enumerate(itertools.accumulate(np.resize(step_seconds[index], 40)), 1):
                results.append(voter.poll(vote(index, step), step in skipped)())
            return results, own.votes

        first, second = on_each_process(monkeypatch, 2, process, [consensus])
        assert first == second
        return first

    return run


@pytest.mark.parametrize(
    ("step_seconds", "votes", "heard_at"),
    [([2, 2], 40, 12), ([0.25, 0.25], 16, 13), ([0.01, 0.01], 12, 17), ([0.01, 2], 40, 12)],
)
def test_one_process_s_request_reaches_all_within_a_second_or_a_step(poll, step_seconds, votes, heard_at):
    results, held = poll(step_seconds, lambda process, step: Vote(interrupt=process == 1 and step >= 12))
    assert (held, [result.stop for result in results].index(True) + 1) == (votes, heard_at)


def test_the_longest_snapshot_interval_stands_between_votes_and_a_save_does_not(poll):
    results, _ = poll([0.01, 0.01], lambda process, step: Vote(save=step == 9, snapshot_interval=3 + process))
    assert {result.snapshot_interval for result in results} == {4}
    assert [step for step, result in enumerate(results, 1) if result.save] == [9]


def test_long_steps_each_have_a_vote_though_the_host_runs_ahead_of_the_devices(poll):
    """After a logged step, an accelerator's next one is queued at once. The host waits for it only later."""
    seconds = [20, 0.001, 10, 10, 10]
    assert poll([seconds, seconds], lambda process, step: Vote())[1] == 40


def test_long_steps_each_have_a_vote_after_a_stretch_of_skipped_ones(poll):
    seconds = [10] * 10 + [0.001] * 20 + [10] * 10
    assert poll([seconds, seconds], lambda process, step: Vote(), skipped=range(10, 30))[1] == 40
