"""Which kernel a GPU gets. The devices are stand-ins, so the check on the device is stood in for too."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

from jaxlm.errors import InputError
from jaxlm.kernels import selection

H100 = SimpleNamespace(platform="gpu", device_kind="NVIDIA H100 80GB HBM3", compute_capability="9.0")
A100 = SimpleNamespace(platform="gpu", device_kind="NVIDIA A100-SXM4-80GB", compute_capability="8.0")
B200 = SimpleNamespace(platform="gpu", device_kind="NVIDIA B200", compute_capability="10.0")
LLAMA = selection.Workload(length=2048, group=8, head_dim=64, dtype=jnp.bfloat16, windows=[0], packed=False)


@pytest.fixture
def choose(monkeypatch):
    def choose(asked, device, wrong=(), used=None, **changes):
        failing = [selection.KERNELS[name] for name in wrong]
        monkeypatch.setattr(selection, "_fault", lambda kernel, *_: "it is wrong" if kernel in failing else None)
        return selection.choose_kernel(selection.candidates(asked, "gpu"), LLAMA._replace(**changes), device, used)

    return choose


def test_auto_takes_the_hopper_kernel_only_where_it_was_measured(choose, monkeypatch):
    monkeypatch.setattr(selection, "HOPPER_IS_FASTEST", [])
    assert (choose("auto", H100), choose("pallas", H100)) == ("cudnn", "pallas-hopper")
    selection.HOPPER_IS_FASTEST.append((H100.device_kind, 2048, 8, 64, 0, False))
    assert choose("auto", H100) == choose("auto", H100, windows=[4096]) == "pallas-hopper"
    assert choose("auto", H100, wrong=["pallas-hopper"]) == choose("cudnn", H100) == choose("auto", A100) == "cudnn"
    for change in ({"length": 4096}, {"group": 4}, {"windows": [0, 512]}, {"dtype": jnp.float16}, {"packed": True}):
        assert choose("auto", H100, **change).startswith("cudnn"), change


def test_packed_documents_go_by_offsets_from_hopper_on(choose, monkeypatch):
    chosen = [choose("auto", device, packed=True) for device in (A100, H100, B200)]
    assert chosen == ["cudnn", "cudnn-ragged", "cudnn-ragged"]
    assert choose("cudnn", H100, wrong=["cudnn-ragged"], packed=True) == "cudnn"
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    assert choose("auto", H100, packed=True) == "cudnn"


def test_a_run_keeps_its_kernel_unless_another_is_asked_for(choose):
    for used in ("cudnn-ragged", "cudnn", "xla"):
        assert choose("auto", H100, used=used, packed=True) == used
    assert choose("pallas", H100, used="cudnn") == "pallas-hopper"


@pytest.mark.parametrize(
    ("device", "change", "message"),
    [
        (A100, {}, "Hopper GPU.*not NVIDIA A100"),
        (B200, {}, "Hopper GPU.*not NVIDIA B200"),
        (H100, {"head_dim": 96}, "64 or 128, not 96"),
        (H100, {"dtype": jnp.float32}, "bf16 train.precision, not float32"),
    ],
)
def test_the_hopper_kernel_says_what_it_lacks(choose, device, change, message):
    with pytest.raises(InputError, match=f"train.attention=pallas needs .*{message}.*use train.attention=auto"):
        choose("pallas", device, **change)
