import math

import numpy as np
import pytest

from jaxlm import RecoveryConfig
from jaxlm.errors import Diverged
from jaxlm.recovery.guard import Guard, Setback

CALM = [3.0, 3.05] * 10


def observe(losses, guard=None, **settings):
    guard = guard or Guard(RecoveryConfig(**settings))
    for step, loss in enumerate(losses, 1):
        guard.observe(step, loss, math.isfinite(loss))
    return guard


@pytest.mark.parametrize("noise", [0.01, 0.3, 1.0])
def test_noise_a_steep_start_and_a_slow_rise_are_not_spikes(noise):
    steps = np.arange(5000)
    curve = 3 + 7 * np.exp(-steps / 20) + np.clip(steps - 1000, 0, 300) / 200
    guard = observe(curve + noise * np.random.default_rng(0).standard_t(4, len(steps)))
    assert np.median(guard.recent) == pytest.approx(4.5, abs=noise)


def test_a_rare_hard_source_and_a_fall_at_an_epochs_end_are_not_spikes():
    chance = np.random.default_rng(0)
    assert len(observe(3 + 1.5 * (chance.random(20_000) < 0.2) + chance.normal(0, 0.05, 20_000)).recent) == 32
    assert observe([*CALM, 3.7, *[2.3] * 8]).suspect_from == 0


def test_a_spike_in_a_replay_replaces_the_ranges_after_it():
    guard = Guard(RecoveryConfig(), skipped=[[100, 110]])
    with pytest.raises(Setback) as raised:
        observe([*CALM, *[9] * 5], guard)
    assert (raised.value.first, guard.skipped) == (20, [])


def test_a_spike_must_last_and_then_blames_the_batch_before_it_too():
    assert observe([*CALM, 9, 9, 9, 9, 3.0]).suspect_from == 0
    with pytest.raises(Setback, match=r"from about 3\.0\d to 3\.70 in steps 21 to 25") as raised:
        observe([*CALM, 9, 8, 5, 4, 3.7])
    assert (raised.value.first, raised.value.last) == (20, 25)
    assert observe([*CALM, *[3.7] * 10], spike=1.0).suspect_from == 0
    assert observe([*CALM, *[9] * 10], rollback=False).suspect_from == 0


def test_junk_that_is_learnt_at_once_is_still_a_spike():
    with pytest.raises(Setback):
        observe([*CALM, 6, 4, 1, 0.2, 0.1])


def test_non_finite_steps_count_from_the_start_but_not_a_loss_scale_finding_its_level():
    with pytest.raises(Setback, match="not finite in steps 1 to 5"):
        observe([math.nan] * 5)
    guard = Guard(RecoveryConfig())
    for step in range(1, 50):
        guard.observe(step, 3.0, updated=False, overflowed=True)
    with pytest.raises(Diverged, match="steps 1 to 50 were all skipped"):
        guard.observe(50, 3.0, updated=False, overflowed=True)


def test_a_skipped_range_grows_to_the_end_of_the_bad_data_and_no_further():
    guard = observe(CALM, Guard(RecoveryConfig(), skipped=[[21, 26]], is_probing=True))
    skipped = [step for step in range(21, 60) if guard.skips(step, lambda step=step: 3.0 if step == 34 else 9.0)]
    assert skipped == list(range(21, 34))
    assert [guard.skipped_up_to(step) for step in (20, 22, 99)] == [0, 2, 13]


def test_switching_rollbacks_off_ends_a_range_that_would_not_end():
    guard = Guard(RecoveryConfig(rollback=False), CALM, skipped=[[21, 26]], is_probing=True)
    assert [guard.skips(step, lambda: 9.0) for step in (26, 27)] == [True, False]


def test_old_rollbacks_do_not_count_against_the_limit():
    guard = Guard(RecoveryConfig(max_rollbacks=2))
    guard.allow_rollback(Setback("late", 1100, 1105), [15, 505])
    with pytest.raises(Diverged, match="soon, after 2 rollbacks"):
        guard.allow_rollback(Setback("soon", 600, 605), [15, 505])
