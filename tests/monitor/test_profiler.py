import jax
import pytest

from jaxlm import LogConfig
from jaxlm.monitor.timers import Profiler


def traced_steps(folder):
    """By trace, as JAX's own reader finds them."""
    found = {}
    for path in folder.glob("tensorboard/plugins/profile/*/rank0-*.xplane.pb"):
        planes = jax.profiler.ProfileData.from_file(str(path)).planes
        events = [event for plane in planes for line in plane.lines for event in line.events]
        found[path.parent.name] = [dict(event.stats)["step_num"] for event in events if event.name == "train"]
    return found


def take(steps, folder, profile):
    """The steps before which the profiler waited for the device."""
    waits = []

    class State:
        def block_until_ready(self):
            waits.append(step)

    with Profiler(LogConfig(profile=profile), str(folder)) as profiler:
        for step in steps:
            profiler.before(step, State())
    return waits


@pytest.mark.parametrize(
    ("steps", "traces", "waits"),
    [
        pytest.param(range(1, 9), {"steps_3-5": [3, 4, 5]}, [3, 6], id="whole", marks=pytest.mark.smoke),
        pytest.param(range(4, 9), {"steps_4-5": [4, 5]}, [4, 6], id="resumed inside"),
        pytest.param(range(1, 5), {"steps_3-4": [3, 4]}, [3], id="ends inside"),
        pytest.param(range(6, 9), {}, [], id="resumed after"),
        pytest.param([3, 4, 2, 3, 4, 5, 6], {"steps_3-4": [3, 4], "steps_5-5": [5]}, [3, 2, 5, 6], id="rolled back"),
        pytest.param([3, 4, 5, 6, 3, 4], {"steps_3-5": [3, 4, 5]}, [3, 6], id="rolled back after"),
    ],
)
def test_a_trace_holds_the_steps_of_the_range_that_ran(tmp_path, steps, traces, waits):
    assert take(steps, tmp_path, (3, 5)) == waits
    assert traced_steps(tmp_path) == traces


def test_by_default_nothing_is_traced(tmp_path):
    assert take(range(1, 9), tmp_path, None) == []
    assert not list(tmp_path.iterdir())


def test_a_trace_that_cannot_be_taken_or_saved_only_warns(tmp_path, caplog):
    with jax.profiler.trace(tmp_path / "the user's"):
        take(range(1, 4), tmp_path, (1, 2))
    (tmp_path / "tensorboard").touch()
    take(range(1, 4), tmp_path, (2,))
    assert [message.partition(":")[0] for message in caplog.messages] == ["cannot profile", "cannot save the profile"]
