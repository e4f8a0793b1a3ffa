import json
import os
import shutil
import socket
import subprocess
import sys

import huggingface_hub.errors
import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxlm
from jaxlm import MeshConfig, ModelConfig
from jaxlm.cli import main
from jaxlm.config.fields import override
from jaxlm.config.presets import PRESETS
from jaxlm.formats import export
from jaxlm.formats.saved_model import open_model
from jaxlm.model.transformer import Transformer
from jaxlm.model.weights import abstract_params
from jaxlm.parallel.sharding import build_mesh
from tests.data.servers import serving_model
from tests.formats.support import NEOX, amend, logits_of, refusal, write_model
from tests.support import ROOT, config_file, read_jsonl, run_jaxlm, saved_arrays


@pytest.fixture
def folder(tmp_path):
    write_model(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.smoke
@pytest.mark.parametrize("settings", [{"tie_embeddings": True}, NEOX], ids=["llama", "neox"])
def test_file_shards_stream_into_device_shards(tmp_path, settings):
    written = write_model(tmp_path, shard_bytes=20_000, **settings)
    assert len(list(tmp_path.glob("model-0000?-of-0000?.safetensors"))) > 2
    saved, mesh = open_model(str(tmp_path)), build_mesh(MeshConfig(data=2, tensor=2), jax.devices())
    abstract = abstract_params(Transformer(saved.config), mesh, np.float32)
    loaded = saved.load(abstract)
    np.testing.assert_equal(jax.device_get(loaded), written)
    assert all(loaded[name].sharding == like.sharding for name, like in abstract.items())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma"}, "model_type is gemma"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "scaling type dynamic"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "mscale": 0.7}}, "RoPE setting mscale is not supported"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "attention_factor": 1.5}}, "attention_factor=1.5"),
        ({"model_type": "olmoe", "clip_qkv": 8}, "clip_qkv=8 is not supported"),
        ({"model_type": "gpt_oss", "quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ({"model_type": "gemma2", "query_pre_attn_scalar": "8"}, "query_pre_attn_scalar must be a number"),
        ({"model_type": "gemma3_text", "rope_parameters": {"sliding_attention": {"type": "linear"}}}, "type linear"),
        ({"model_type": "gemma3", "text_config": 3}, "text_config must be a JSON object"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": [1]}, "only the first layers can be dense"),
        ({"model_type": "smollm3", "no_rope_layers": [0, 1]}, "no_rope_layers must have"),
        ({"model_type": "qwen3_5_text", "layer_types": ["linear_attention"] * 2}, "must have both"),
        ({"layer_types": ["linear_attention"] * 2}, "linear_attention in layer_types is not supported"),
        ({"hidden_act": "relu"}, "hidden_act=relu"),
        ({"auto_map": {"AutoModel": "code.Model"}}, "never runs a model's own code"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": "32"}, "hidden_size must be an integer"),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": None}, "max_window_layers must be"),
        ({"intermediate_size": 64}, "has shape (32, 48), not (32, 64)"),
        ({"num_hidden_layers": 1}, "is unexpected"),
        ({"attention_bias": True}, "bias is missing"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs"),
        ({"vocab_size": 200}, "257 tokens, more than the 200 rows"),
        ({"attention_chunk_size": 8}, "attention_chunk_size is not supported"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights is not supported"),
        ({"layer_types": "full_attention"}, "layer_types must be a list"),
        ({"layer_types": ["full_attention"]}, "layer_types has 1 entries"),
        (
            {"model_type": "gpt_neox", "hidden_act": "gelu", "rope_theta": 5},
            "rope_theta=5 contradicts the other settings",
        ),
    ],
)
def test_an_unsupported_config_is_refused_by_name(folder, capsys, changes, message):
    amend(folder / "config.json", **changes)
    assert message in refusal(capsys, "generate", folder, "--prompt", "a")


def test_damaged_weights_are_refused_before_a_run_starts(folder, config, tmp_path, capsys):
    weights, command = folder / "model.safetensors", ["train", "--init_from", folder, "--config"]
    command.append(config_file(config, tmp_path / "config.py"))
    weights.write_bytes(weights.read_bytes()[:-1])
    assert f"{weights} is truncated" in refusal(capsys, *command)
    weights.rename(folder / "pytorch_model.bin")
    assert "never opens pickled weights" in refusal(capsys, *command)
    assert "exceeds the model's context" in refusal(capsys, *command, "--data.seq_len", 1024)
    assert "model.width cannot be 64" in refusal(capsys, *command, "--model.width", 64)
    assert not (tmp_path / "run").exists()


def test_missing_models_are_named(tmp_path, capsys):
    assert f"nothing at {tmp_path}/absent" in refusal(capsys, "eval", tmp_path / "absent", "--data", "builtin")
    assert "holds no model" in refusal(capsys, "generate", tmp_path, "--prompt", "a")


def test_an_unreachable_hub_is_named(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "NO_PROXY": "127.0.0.1"}
        result = run_jaxlm("generate", "some/model@v2", "--prompt", "a", HF_HOME=str(tmp_path), **hub)
    assert result.returncode == 2
    assert "some/model@v2 is not a local folder, and the Hub cannot be reached" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_misspelt_run_is_not_only_a_missing_hub_model(tmp_path, monkeypatch, capsys):
    def not_on_the_hub(*arguments, **options):
        raise huggingface_hub.errors.HFValidationError

    monkeypatch.setattr(huggingface_hub, "snapshot_download", not_on_the_hub)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/tiny").mkdir(parents=True)
    assert "did you mean runs/tiny?" in refusal(capsys, "generate", "runs/tniy", "--prompt", "a")


def test_a_model_from_the_hub_says_once_that_it_downloads_and_draws_no_bars_in_a_log(folder, tmp_path):
    code = (
        "from jaxlm.data.model_folder import ModelFolder\n"
        "from jaxlm.monitor.console import messages_shown\n"
        "with messages_shown():\n"
        "    for _ in 'fresh', 'cached':\n"
        "        ModelFolder('some/model', ['*.json']).fetch(['model.safetensors'])"
    )
    with serving_model("some/model", folder, tmp_path / "home") as hub:
        result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=os.environ | hub, capture_output=True)
    assert result.stderr.decode() == "Downloading the weights of some/model\n"
    (fetched,) = (tmp_path / "home").rglob("snapshots/*/model.safetensors")
    assert fetched.read_bytes() == (folder / "model.safetensors").read_bytes()


def test_identity_follows_the_weights_and_not_the_place(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert open_model(str(copy)).identity() == open_model(str(folder)).identity()
    tensors = safetensors.numpy.load_file(copy / "model.safetensors")
    tensors["model.norm.weight"] = tensors["model.norm.weight"] + 1
    safetensors.numpy.save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    assert open_model(str(copy)).identity() != open_model(str(folder)).identity()


@pytest.mark.parametrize(
    "mesh", [pytest.param({"mesh.fsdp": 2}, marks=pytest.mark.exhaustive), {"mesh.tensor": 2}], ids=["fsdp", "tensor"]
)
def test_the_first_loss_with_biases_is_the_models_own_on_any_mesh(config, tmp_path, capsys, use_devices, mesh):
    use_devices(2)
    write_model(tmp_path / "base", **NEOX)
    changes = {"init_from": str(tmp_path / "base"), "model": ModelConfig(), "data.tokenizer": None, **mesh}
    config = override(config, changes | {"data.documents": "joined", "train.steps": 1, "eval.at_start": False})
    loss = jaxlm.fit(override(config, {"eval.at_end": False}))["loss"]

    assert main(["inspect", "--json", "--config", str(config_file(config, tmp_path / "config.py"))]) == 0
    batch = {name: np.array(rows) for name, rows in json.loads(capsys.readouterr().out).items()}
    log_chances = np.asarray(jax.nn.log_softmax(logits_of(tmp_path / "base", batch["tokens"])))
    losses = -np.take_along_axis(log_chances, batch["targets"][..., None], -1)[..., 0]
    assert loss == pytest.approx(np.average(losses, weights=batch["weights"]), abs=1e-5)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_run_resumes_samples_and_exports_without_its_base(folder, config, tmp_path, use_devices):
    use_devices(2)
    amend(folder / "tokenizer_config.json", chat_template="[{{ messages[0].content }}]")
    command = ["train", "--config", str(config_file(config, tmp_path / "config.py")), "--init_from", str(folder)]
    command += ["--model.window", "8", "--eval.prompt", "the", "--eval.at_start", "false"]
    assert main([*command, "--train.stop_at", "2"]) == 0
    shutil.rmtree(folder)
    assert main(command) == 0
    (sample,) = (event for event in read_jsonl(tmp_path / "run/events.jsonl") if event["event"] == "sample")
    again = jaxlm.load(tmp_path / "run").generate("the", max_tokens=64, temperature=0.7)
    assert (sample["step"], sample["text"]) == (6, "the" + again)

    assert run_jaxlm("export", tmp_path / "run", tmp_path / "out").returncode == 0  # on one device, not two
    exported = open_model(str(tmp_path / "out"))
    assert (exported.config.window, exported.tokenizer.chat_template) == (8, "[{{ messages[0].content }}]")
    trained = saved_arrays(tmp_path / "run/checkpoints/6")
    np.testing.assert_equal(jax.device_get(export.load_on_host(exported, "float32")), trained)
    assert len({open_model(str(tmp_path / f"run/checkpoints/{step}")).identity() for step in (2, 6)}) == 2


def test_models_lists_the_presets_with_their_sizes(capsys):
    assert main(["models"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert [row[0] for row in rows] == list(PRESETS)
    assert rows[0][:2] == ["smollm2-135m", "134,515,008"]
    assert (rows[0][-1], rows[-1][-1]) == ("llama", "qwen3_5_moe_text")
