import json
import math
import re

import numpy as np
import pytest

from jaxlm import RecoveryConfig
from jaxlm.errors import Diverged
from jaxlm.recovery.spikes import Rollback, SpikeDetector

CALM = [3.0, 3.05] * 10


def detector(vocab_size=1, steps=0, saved=None, **settings):
    spikes = SpikeDetector(RecoveryConfig(**settings), vocab_size, steps)
    spikes.load_state_dict(saved or {})
    return spikes


def first_rollback(losses, spikes=None):
    spikes = spikes or detector()
    return next(filter(None, (spikes.observe(step, x, math.isfinite(x)) for step, x in enumerate(losses, 1))), None)


def observe(losses, spikes=None, **settings):
    """Losses that cause no rollback."""
    spikes = spikes or detector(**settings)
    assert first_rollback(losses, spikes) is None
    return spikes


@pytest.mark.parametrize("noise", [0.01, 0.3, 1.0])
def test_noise_a_steep_start_and_a_slow_rise_are_not_spikes(noise):
    steps = np.arange(5000)
    curve = 3 + 7 * np.exp(-steps / 20) + np.clip(steps - 1000, 0, 300) / 200
    spikes = observe(curve + noise * np.random.default_rng(0).standard_t(4, len(steps)))
    assert np.median(spikes.recent) == pytest.approx(4.5, abs=noise)


def test_a_rare_hard_source_and_a_fall_at_an_epochs_end_are_not_spikes():
    chance = np.random.default_rng(0)
    assert len(observe(3 + 1.5 * (chance.random(20_000) < 0.2) + chance.normal(0, 0.05, 20_000)).recent) == 32
    assert observe([*CALM, 3.7, *[2.3] * 8]).suspect_from == 0


def test_a_spike_in_a_replay_replaces_the_ranges_after_it():
    spikes = detector(saved={"skipped": [[100, 110]]})
    assert (first_rollback([*CALM, *[9] * 5], spikes).first, spikes.skipped) == (20, [])


def test_a_spike_must_last_and_then_blames_the_batch_before_it_too():
    assert observe([*CALM, 9, 9, 9, 9, 3.0]).suspect_from == 0
    rollback = first_rollback([*CALM, 9, 8, 5, 4, 3.7])
    assert re.search(r"from about 3\.0\d to 3\.70 in steps 21 to 25", rollback.cause)
    assert (rollback.first, rollback.last) == (20, 25)
    assert observe([*CALM, *[3.7] * 10], spike=1.0).suspect_from == 0
    assert observe([*CALM, *[9] * 10], rollback=False).suspect_from == 0


def test_junk_that_is_learnt_at_once_is_still_a_spike():
    assert first_rollback([*CALM, 6, 4, 1, 0.2, 0.1])


def test_non_finite_steps_count_from_the_start_but_not_a_loss_scale_finding_its_level():
    assert "not finite in steps 1 to 5" in first_rollback([math.nan] * 5).cause
    spikes = detector()
    for step in range(1, 50):
        assert not spikes.observe(step, 3.0, updated=False, overflowed=True)
    with pytest.raises(Diverged, match="steps 1 to 50 were all skipped"):
        spikes.observe(50, 3.0, updated=False, overflowed=True)


def test_a_skipped_range_grows_to_the_end_of_the_bad_data_and_no_further():
    spikes = observe(CALM, detector(saved={"skipped": [[21, 26]], "is_probing": True}))
    skipped = [step for step in range(21, 60) if spikes.skips(step, lambda step=step: 3.0 if step == 34 else 9.0)]
    assert skipped == list(range(21, 34))
    assert [spikes.skipped_up_to(step) for step in (20, 22, 99)] == [0, 2, 13]


def test_switching_rollbacks_off_ends_a_range_that_would_not_end():
    spikes = detector(rollback=False, saved={"recent": CALM, "skipped": [[21, 26]], "is_probing": True})
    assert [spikes.skips(step, lambda: 9.0) for step in (26, 27)] == [True, False]


def test_old_rollbacks_do_not_count_against_the_limit():
    spikes = detector(max_rollbacks=2, saved={"skipped": [[10, 15], [500, 505]]})
    spikes.count(Rollback("late", 1100, 1105), 1105)
    with pytest.raises(Diverged, match="soon, after 2 rollbacks"):
        spikes.count(Rollback("soon", 600, 605), 605)


STEPS = np.arange(3000)


@pytest.mark.parametrize(
    ("curve", "vocab_size"),
    [
        (5.8 + 1.6 * STEPS, 257),
        (3 + 8 * np.exp(-STEPS / 20) + np.clip(STEPS - 500, 0, 2000) / 500, 50_000),
        (1.2 + np.clip(STEPS, 0, 500) / 150, 50_000),
        (np.where(STEPS < 3, 2.0, 14.0), 50_000),
    ],
    ids=["from the start", "back to unigrams", "a fine-tune", "before spikes count"],
)
def test_a_slow_blow_up_ends_the_run(curve, vocab_size):
    spikes = detector(vocab_size)
    with pytest.raises(Diverged, match=r"the loss has risen to .*lower optim\.lr"):
        observe(curve + np.random.default_rng(0).normal(0, 0.05, len(curve)), spikes)
    assert curve[spikes.last_good_step] < max(curve[: spikes.last_good_step + 1].min() + 1.5, 7.5)
    assert not observe(curve, rollback=False).abnormal_since


@pytest.mark.parametrize(
    "losses",
    [
        lambda chance: 0.2 + 0.6 * np.sin(STEPS / 300) ** 2 + chance.normal(0, 0.01, len(STEPS)),
        lambda chance: 3 * np.exp(-STEPS / 200) + chance.exponential(1.0, len(STEPS)),
        lambda chance: np.where(STEPS % 2, 1.0, 6.0) + chance.normal(0, 0.1, len(STEPS)),
        lambda chance: np.where((STEPS > 1) & (STEPS < 6), 15, 3 + 8 * np.exp(-STEPS / 50)),
    ],
    ids=["re-warming", "one row a step", "two unlike sources", "no warm-up"],
)
def test_healthy_runs_get_no_warning(losses, caplog):
    observe(losses(np.random.default_rng(0)), vocab_size=50_000, steps=len(STEPS))
    assert not caplog.text


def test_a_rise_from_the_first_loss_only_warns_while_it_beats_a_uniform_guess(caplog):
    spikes = observe([1.0, *[7.0] * 99], vocab_size=50_000, steps=100)
    assert (re.findall(r"in steps 2 to (\d+); optim.lr", caplog.text), spikes.abnormal_since) == (["33", "100"], 2)


def test_the_saved_names_are_those_of_format_1():
    saved = {"recent": CALM, "suspect_from": 30, "suspects": [9.0], "idle": 1, "skipped": [[5, 9]], "is_probing": True}
    saved |= {"first_loss": 5.0, "lowest_ceiling": 4.0, "rising_from": 25, "is_high": True}
    assert detector().state_dict().keys() == saved.keys()
    assert detector(saved=saved).state_dict() == saved


def test_a_rise_is_remembered_across_a_restart_but_not_across_other_data():
    spikes = observe(np.linspace(3, 4.8, 200))
    saved = json.loads(json.dumps(spikes.state_dict()))
    with pytest.raises(Diverged):
        observe(np.linspace(4.8, 5.6, 100), detector(saved=saved))
    spikes.forget_losses()
    assert not observe([8.0] * 100, spikes).abnormal_since
