"""The version check, and each private or version-dependent API against the installed libraries."""

import ast
import os
import re
import shlex
import socket
import subprocess
import sys
import tomllib
from importlib import metadata
from importlib.util import find_spec

import jax
import numpy as np
import pytest
from packaging.requirements import Requirement
from packaging.version import Version

import jaxlm
from jaxlm import _compat
from jaxlm._compat import SUPPORTED, check_versions
from jaxlm.checkpoint import arrays
from jaxlm.cli import COMMANDS, main
from jaxlm.parallel.distributed import jax_config
from jaxlm.plan.targets import named_target
from jaxlm.training.estimates import CHIPS
from tests.support import ROOT

NEWEST = {name: newest for name, (_, newest) in SUPPORTED.items()}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Call it to put the records of the newest supported releases, with changes, ahead of the real ones."""

    def write(changes, requires=None):
        for name, version in (NEWEST | changes).items():
            folder = tmp_path / f"{name.replace('-', '_')}-{version}.dist-info"
            folder.mkdir()
            needs = "".join(f"Requires-Dist: {line}\n" for line in (requires or {}).get(name, ()))
            (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}")
        monkeypatch.syspath_prepend(tmp_path)

    return write


def test_the_ranges_are_those_that_pip_installs_and_end_at_the_locked_releases():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    capped = {Requirement(line) for line in dependencies if "<" in str(Requirement(line).specifier)}
    assert capped == {Requirement(f"{name}>={oldest},<={newest}") for name, (oldest, newest) in SUPPORTED.items()}
    locked = tomllib.loads((ROOT / "uv.lock").read_text())["package"]
    assert NEWEST.items() <= {(package["name"], package["version"]) for package in locked}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {name: oldest for name, (oldest, _) in SUPPORTED.items()},
        {"jax": "0.11.2.dev20261101+abc123", "jaxlib": "0.12.1+cuda13"},
    ],
    ids=["newest", "oldest", "own builds"],
)
def test_supported_releases_pass(install, changes):
    install(changes, {"jax": ['jaxlib==0.1; extra == "ci"', "absent>=1"]})
    assert main(["models"]) == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"jax": "99.0"}, "jax 99.0 is installed, and jaxlm works with 0.10.2 to "),
        ({"orbax-checkpoint": "0.11.9"}, "orbax-checkpoint 0.11.9 is installed, and jaxlm works with 0.12 to "),
        ({"jaxlib": "0.10.2"}, r"jaxlib 0.10.2 is installed, and jax \S+ needs jaxlib>=0.12"),
        ({"jax": "0.10.2"}, r"jax 0.10.2 is installed, and flax \S+ needs jax>=0.11.1"),
        ({"flax": "0.12.9"}, r"flax 0.12.9 is installed, and jax \S+ needs flax>=0.12.10"),
    ],
)
def test_a_mismatch_is_named(install, changes, message):
    install(changes, {"jax": ["jaxlib>=0.12"], "flax": ["jax>=0.11.1"]})
    with pytest.raises(jaxlm.JaxlmError, match=message):
        check_versions()


def test_the_fix_is_for_this_python_and_brings_the_accelerators_plugin_along(install):
    install({"jax": "99.0", "jax-cuda13-plugin": "99.0"})
    with pytest.raises(jaxlm.JaxlmError) as refusal:
        check_versions()
    command = shlex.split(str(refusal.value).splitlines()[-1])
    assert command[:6] == [sys.executable, "-m", "pip", "install", "--upgrade", f"jax[cuda13]<={NEWEST['jax']}"]
    assert f"flax<={NEWEST['flax']}" in command


def test_every_way_in_refuses(install, capsys):
    install({"jax": "99.0"})
    for command in COMMANDS:
        assert main([command]) == 2
        assert capsys.readouterr().err.startswith("error: jax 99.0 is installed")
    for call in (lambda: jaxlm.fit(jaxlm.Config()), lambda: jaxlm.load("nowhere")):
        with pytest.raises(jaxlm.JaxlmError, match=r"jax 99\.0 is installed") as refusal:
            call()
        assert refusal.value.exit_code == 2


def test_the_refusal_comes_before_the_import_that_would_fail(install, tmp_path):
    install({"jax": "99.0"})
    (tmp_path / "jax.py").write_text("raise ImportError")
    command = [sys.executable, "-m", "jaxlm.train", "--config", "tiny"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 2), result.stderr


def run_python(code, **variables):
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, env=os.environ | variables, capture_output=True, text=True, timeout=200
    )
    assert result.returncode == 0, result.stderr


def private_uses(source):
    """Private names of other packages, whether imported or reached from an import, and tests of their versions."""
    tree, foreign = ast.parse(source), set()
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            name = ".".join(filter(None, [getattr(node, "module", None), alias.name]))
            if not name.startswith(("jaxlm", "__future__")):
                foreign.add((alias.asname or alias.name).partition(".")[0])
                if re.search(r"\._[a-z]|^etils|topologies$|^wandb\.sdk|^tensorflow_datasets\.core", name):
                    yield name
    for name in (ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)):
        is_private = name.partition(".")[0] in foreign and re.search(r"\._[a-z]\w*$", name)
        if is_private or name.endswith((".__version_info__", ".runtime_type", "primitive.name", ".compiler_ir")):
            yield name


def test_no_other_module_uses_a_private_api():
    documented = {"os._exit", "sys._getframe"}
    found = {
        path.relative_to(ROOT / "jaxlm").as_posix(): uses
        for path in (ROOT / "jaxlm").rglob("*.py")
        if (uses := set(private_uses(path.read_text())) - documented)
    }
    expected = {"jax._src.xla_bridge", "xla_bridge._backend_errors", "jax.__version_info__", "primitive.name"}
    assert expected <= found.pop("_compat.py")
    assert not found


def test_importing_it_imports_none_of_the_libraries():
    run_python("import sys, jaxlm._compat; assert not {'jax', 'jaxlib', 'orbax', 'etils', 'gcsfs'} & set(sys.modules)")


def test_the_version_of_jax():
    major, minor, patch = Version(metadata.version("jax")).release
    assert _compat.jax_is_at_least(major, minor)
    assert not _compat.jax_is_at_least(major, minor, patch + 1)


@pytest.mark.slow
def test_a_process_joins_a_coordination_service_that_it_did_not_start():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    service = _compat.start_coordination_service(address, 1)
    code = f"""if True:
        import jax
        from jaxlm._compat import *
        assert distributed_client() is None
        jax.distributed.initialize("{address}", 1, 0, cluster_detection_method="deactivate")
        distributed_client().key_value_set("folder/key", "value")
        distributed_client().wait_at_barrier("barrier", 10_000)
        assert (distributed_rank(), distributed_client().key_value_dir_get("folder/")) == (0, [("folder/key", "value")])
        assert not backends_are_initialized()
        jax.devices()
        assert backends_are_initialized()
    """
    try:
        run_python(code, JAX_COORDINATOR_BIND_ADDRESS="127.0.0.1:0")
    finally:
        service.shutdown()


def test_clusters_are_detected_from_variables(monkeypatch):
    assert (_compat.detect_cluster(), _compat.count_tpu_hosts()) == (None, 1)
    task = {"JOB_ID": "7", "STEP_NODELIST": "n[3-4]", "NTASKS": "4", "PROCID": "3", "LOCALID": "1"}
    for name, value in task.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setenv("JAX_COORDINATOR_PORT", "1234")
    assert _compat.detect_cluster() == ("n3:1234", 4, 3)
    monkeypatch.setattr("jax._src.clusters.cloud_tpu_cluster.running_in_cloud_tpu_vm", True)
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "a,b,c")
    assert _compat.count_tpu_hosts() == 3


@pytest.mark.slow
@pytest.mark.skipif(any(map(find_spec, ["jax_plugins", "libtpu"])), reason="a real plugin is installed")
def test_the_errors_of_plugins_and_backends_are_returned(tmp_path):
    (tmp_path / "jax_plugins").mkdir()
    (tmp_path / "jax_plugins/broken.py").write_text("def initialize(): raise RuntimeError('no driver')")
    code = """if True:
        import jax.extend.backend
        from jaxlm._compat import *
        is_loaded, errors = load_plugins()
        assert (is_loaded, list(map(str, errors)), has_libtpu()) == (False, ["no driver"], False)
        def fail(): raise RuntimeError("no device")
        jax.extend.backend.register_backend_factory("failing", fail, fail_quietly=True)
        jax.devices()
        assert (backend_error("failing"), backend_error("cpu")) == ("no device", None)
    """
    run_python(code, PYTHONPATH=str(tmp_path), JAX_PLATFORMS="")


@pytest.mark.parametrize(
    ("target", "kind", "count"),
    [
        pytest.param("h100-16", "NVIDIA H100 80GB HBM3", 16, marks=pytest.mark.gpu_compiler),
        pytest.param("v5e-8", "TPU v5 lite", 8, marks=pytest.mark.tpu_compiler),
    ],
)
def test_offline_devices_are_compile_only(target, kind, count):
    devices = named_target(target).devices()
    assert [(device.device_kind, _compat.is_compile_only(device)) for device in devices] == [(kind, True)] * count


def test_jax_s_grouped_kernel_is_traced_for_an_absent_gpu():
    from jax.experimental.pallas.ops.gpu.transposed_ragged_dot_mgpu import transposed_ragged_dot

    def trace():
        x, blocks = np.zeros((64, 64), np.float16), dict.fromkeys(("block_m", "block_n", "block_k"), 64)
        options = {"group_sizes": np.int32([64]), "max_concurrent_steps": 2, "grid_block_n": 1}
        return jax.eval_shape(lambda: transposed_ragged_dot(x, x, **blocks, **options))

    with pytest.raises(AttributeError):
        trace()
    with _compat.gpu_core_count(132):
        assert trace().shape == (1, 64, 64)


def test_cudnn_takes_the_head_sizes_of_an_absent_gpu():
    from jax._src.cudnn.fused_attention_stablehlo import check_is_flash_attention

    def check(chip):
        x = np.zeros((1, 2, 1, 256))
        with _compat.cudnn_limits_of(CHIPS[chip]):
            check_is_flash_attention(x, x, x, 0, 91_500, has_bias=False, is_training=True)

    check("h100")
    with pytest.raises(NotImplementedError, match="<= 128"):
        check("a100")


@pytest.mark.parametrize("is_causal", [True, False])
def test_our_call_of_cudnns_backward_pass_is_jaxs_own(monkeypatch, is_causal):
    monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91_000)
    x, counts = jax.numpy.zeros((1, 4, 2, 8), "bfloat16"), np.ones(1, np.int32)
    options = (np.ones((1, 1, 4, 4), bool), ()) if is_causal else (None, (counts, counts))

    def forward(x):
        return _compat.cudnn_forward(x, (x, x), *options, 0.5)

    def backward_call(function):
        (call,) = (each for each in jax.make_jaxpr(function)(x).eqns if "bwd" in each.primitive.name)
        has_bias, _ = call.params["variadic_args"]  # jax 0.10.2 also takes a mask's gradient
        return [each.aval for each in call.invars], call.params | {"variadic_args": has_bias, "seed": None}

    assert jax.eval_shape(forward, x)[1] == jax.ShapeDtypeStruct((1, 2, 4), np.float32)
    ours = backward_call(lambda x: _compat.cudnn_backward(x, (x, x), *options, 0.5, *forward(x)[::-1], x))
    assert ours == backward_call(lambda x: jax.vjp(lambda x: forward(x)[0], x)[1](x))


def test_a_real_device_is_not_compile_only():
    assert not _compat.is_compile_only(jax.devices()[0])


def test_embedded_constants_are_in_the_text_of_a_program():
    with jax_config(**_compat.settings_to_embed_constants()):
        texts = {jax.jit(lambda x, n=n: x + np.arange(n, n + 4096)).lower(1).as_text() for n in (0, 1)}
    assert len(texts) == 2


def test_the_arguments_that_a_program_uses_are_named():
    (used,) = _compat.used_arguments(jax.jit(lambda first, second: second + 1).lower(1, 2))
    assert "second" in used


def test_the_remat_policy_picks_cudnns_forward_pass():
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    assert _compat.is_cudnn_forward(cudnn._dot_product_attention_fwd_p_wrapper)
    assert not _compat.is_cudnn_forward(cudnn._dot_product_attention_bwd_p_wrapper)


def test_a_merged_index_accounts_for_every_byte_of_an_array(tmp_path):
    from etils import epath

    values = np.random.default_rng(0).integers(256, size=100_000, dtype=np.uint8)  # which do not compress
    arrays.save(f"{tmp_path}/1", {"tree": {"values": jax.numpy.asarray(values)}})()
    tree = tmp_path / "1/tree"
    (tree / "manifest.ocdbt").unlink()
    _compat.merge_ocdbt_indexes(epath.Path(tree))
    ((file, end),) = _compat.ocdbt_value_ends(str(tree))
    assert values.nbytes <= end <= (tree / file).stat().st_size


def test_our_epath_takes_brackets_literally_and_reports_a_failed_read(tmp_path):
    (folder := tmp_path / "lr[3e-4]").mkdir()
    (folder / "a.json").write_text("{}")
    failed = []
    path = _compat.storage_path_class(failed)(folder)
    assert [(each.name, each.read_text()) for each in path.glob("*.json")] == [("a.json", "{}")]
    with pytest.raises(FileNotFoundError):
        (path / "missing").read_text()
    with pytest.raises(IsADirectoryError) as error:
        path.read_text()
    assert failed == [error.value]


@pytest.mark.slow
def test_epath_gets_our_kind_of_client_and_fsspec_keeps_its_settings(tmp_path, bucket):
    (tmp_path / "tensorflow.py").write_text("raise RuntimeError('epath chose TensorFlow')")
    bucket.write("file", b"first")
    code = """if True:
        import copy, os, fsspec, gcsfs
        from etils import epath
        from jaxlm import _compat, storage
        settings = lambda: (dict(fsspec.registry), copy.deepcopy(fsspec.config.conf), dict(os.environ))
        before = settings()
        _compat.make_epath_use_gcsfs()
        assert settings() == before
        names = lambda: [path.name for path in epath.Path("gs://bucket").iterdir()]
        assert names() == ["file"]
        storage.write_bytes("gs://bucket/later", b"second")
        assert names() == ["file", "later"]
    """
    run_python(code, PYTHONPATH=str(tmp_path), EPATH_USE_TF="1")
