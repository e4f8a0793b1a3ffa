"""`data.add_tokens` from the first weights through training and resuming to the exports."""

import math
import shutil

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm import MeshConfig, ModelConfig
from jaxlm.cli import main
from jaxlm.config.fields import override
from jaxlm.errors import InputError
from jaxlm.formats.peft import write_adapter
from jaxlm.formats.saved_model import open_model
from jaxlm.model.weights import abstract_params
from jaxlm.parallel.sharding import build_mesh
from jaxlm.plan.planner import resolve_config
from jaxlm.training.starting_point import open_reference, starting_point
from tests.data.chats import write_rows
from tests.data.support import dataset_of
from tests.data.test_new_tokens import CHATML
from tests.formats.support import NEOX, amend, logits_of, write_model
from tests.support import config_file, read_jsonl, saved_arrays, small_config
from tests.training.runs import assert_same_run, fit

QUESTION = [{"role": "user", "content": "7?"}]
TOKENS = np.array([[257, 117, 10, 55, 258, 10, 257, 97, 258]])
LORA = {"lora.rank": 4}


@pytest.fixture
def tuning(tmp_path, use_devices):
    """Teaches the model in `base` to say yes in ChatML."""
    use_devices(1)
    rows = [{"prompt": f"{number}?", "completion": "yes"} for number in range(60)]
    paths = {"out_dir": str(tmp_path / "run"), "init_from": str(tmp_path / "base")}
    data = {"data.train": str(write_rows(tmp_path / "chats.jsonl", rows)), "data.tokenizer": None}
    chat = {"data.chat_template": "chatml", "data.add_tokens": CHATML}
    quick = {"optim.lr": 0.03, "eval.at_start": False, "eval.at_end": False, "log.to": ()}
    return small_config(paths | data | chat | quick | {"model": ModelConfig()})


def weights_of(saved, mesh=None):
    mesh = mesh or build_mesh(MeshConfig(), jax.devices()[:1])
    return saved.load(abstract_params(saved.transformer(), mesh, np.float32))


@pytest.mark.parametrize(("rows", "grown", "tensor"), [(257, 259, 2), (258, 260, 2), (264, 264, 1)])
def test_new_rows_are_the_mean_of_the_old_tokens_and_stay_sharded(tuning, tmp_path, use_devices, rows, grown, tensor):
    use_devices(4)
    before = write_model(tmp_path / "base", vocab_size=rows)
    start = starting_point(tuning)
    assert start.config.model.vocab_size == resolve_config(tuning).model.vocab_size == grown
    after = weights_of(start.base, build_mesh(MeshConfig(tensor=tensor), jax.devices()))
    for name in ("embedding", "head"):
        expected = np.concatenate([before[name], np.zeros((grown - rows, 32))])
        expected[[257, 258, *range(rows, grown)]] = before[name][:257].mean(0)
        np.testing.assert_allclose(after[name], expected, atol=1e-6)
        assert after[name].addressable_shards[0].data.shape[0] == (grown // tensor if rows % 2 == 0 else grown)


@pytest.mark.parametrize("changes", [{}, {"data.add_tokens": ()}, {"data.tokenizer": "bytes"}])
def test_a_later_run_keeps_the_trained_rows_and_takes_the_first_config_s_vocab_size(tuning, tmp_path, changes):
    write_model(tmp_path / "base", vocab_size=257)
    tuned = write_model(tmp_path / "tuned", starting_point(tuning).tokenizer, vocab_size=259)
    later = {"init_from": str(tmp_path / "tuned"), "model.vocab_size": 257, "objective.name": "dpo"}
    config, base, _ = starting_point(override(tuning, later | changes))
    for saved in (base, open_reference(config)):
        np.testing.assert_array_equal(weights_of(saved)["head"], tuned["head"])
    assert starting_point(override(tuning, later | changes | LORA)).config.lora.also_train == ()
    with pytest.raises(InputError, match="vocab_size cannot be 200"):
        starting_point(override(tuning, later | changes | {"model.vocab_size": 200}))


def test_a_tokenizer_that_is_trained_leaves_room_for_them(text_file):
    tokenizer = dataset_of(text_file, tokenizer=None, add_tokens=CHATML, changes={"model.vocab_size": 280}).tokenizer
    assert tokenizer.encode(["".join(CHATML)])[0].tolist() == [278, 279]
    assert resolve_config(small_config({"data.add_tokens": CHATML})).model.vocab_size == 259


def test_the_commands_that_look_at_data_know_them(tuning, tmp_path, capsys):
    write_model(tmp_path / "base", vocab_size=257)
    file = config_file(override(tuning, {"data.add_tokens": ()}), tmp_path / "c.py")
    flags = ["--config", str(file), "--data.add_tokens", *CHATML]
    assert main(["prepare", *flags[:2]]) == 2
    assert "--data.add_tokens '<|im_start|>' '<|im_end|>'" in capsys.readouterr().err
    assert main(["prepare", "--check", *flags]) == main(["inspect", *flags]) == 0
    assert "<|im_start|>assistant\n⟦yes<|im_end|>⟧" in capsys.readouterr().out
    assert main(["prepare", "--check", *flags, "--init_from", "none"]) == 0  # its tokenizer is still to be trained


@pytest.mark.slow
@pytest.mark.parametrize("changes", [pytest.param({}, marks=pytest.mark.exhaustive), LORA], ids=["full", "lora"])
def test_a_model_learns_to_stop_at_a_new_token_and_resumes_exactly(tuning, tmp_path, capsys, changes):
    write_model(tmp_path / "base", vocab_size=258)
    config = override(tuning, changes | {"train.steps": 30, "model.vocab_size": 258})
    fit(config, {"out_dir": str(tmp_path / "whole")})
    fit(config, {"train.stop_at": 10})
    with pytest.raises(InputError, match="lacks '<x>', and a run that resumes keeps its tokenizer"):
        fit(config, {"data.add_tokens": (*CHATML, "<x>")})
    assert main(["inspect", "--config", str(config_file(config, tmp_path / "c.py"))]) == 0
    assert "warning" not in capsys.readouterr().err
    assert main(["train", "--resume", config.out_dir, "--train.stop_at", "20"]) == 0
    fit(config)
    assert_same_run(config.out_dir, tmp_path / "whole", 30)
    assert jaxlm.load(config.out_dir).generate(QUESTION, max_tokens=20) == "yes"

    expected = logits_of(config.out_dir, TOKENS)
    assert expected.shape[-1] == 260
    for kind in ("hf", "peft") if changes else ("hf",):
        exported = logits_of(jaxlm.export(config.out_dir, tmp_path / kind, format=kind), TOKENS)
        np.testing.assert_allclose(exported[..., :259], expected[..., :259], atol=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("lora", [{}, LORA, LORA | {"lora.quantize": "nf4"}], ids=["full", "lora", "qlora"])
def test_dpo_starts_equal_to_its_reference(tuning, tmp_path, use_devices, lora):
    """Whether it adds the tokens itself, or follows a run that did, and on a mesh that splits the vocabulary."""
    use_devices(4)
    write_model(tmp_path / "base", vocab_size=258, width=64, mlp_width=128)
    config = override(tuning, lora | {"mesh.tensor": 2, "train.steps": 2, "data.seq_len": 64})
    fit(config)
    pairs = [{"prompt": f"{number}?", "chosen": "yes", "rejected": "no"} for number in range(60)]
    dpo = override(config, {"objective.name": "dpo", "data.train": str(write_rows(tmp_path / "pairs.jsonl", pairs))})
    follows = {"init_from": config.out_dir, "lora.quantize": "none"}
    starts = [{}, {"objective.reference": config.init_from}, follows, follows | {"data.add_tokens": ()}]
    for number, changes in enumerate(starts):
        changes = changes | {"out_dir": str(tmp_path / str(number))}
        fit(dpo, changes | {"train.stop_at": 1})
        fit(dpo, changes)
        first, second = (row["loss"] for row in read_jsonl(tmp_path / f"{number}/metrics.jsonl") if "loss" in row)
        assert first == pytest.approx(math.log(2), abs=1e-4) != second
        assert logits_of(changes["out_dir"], TOKENS).shape[-1] == 260


@pytest.mark.exhaustive
def test_a_run_from_nothing_has_them_and_resumes(tuning, tmp_path):
    model = small_config({"model.vocab_size": 280}).model
    config = override(
        tuning, {"init_from": None, "model": model, "train.steps": 30, "data.cache_dir": str(tmp_path / "c")}
    )
    fit(config, {"train.stop_at": 10})
    shutil.rmtree(tmp_path / "c")
    fit(config)
    assert saved_arrays(tmp_path / "run/checkpoints/30")["embedding"].shape == (280, 32)
    assert jaxlm.load(config.out_dir).generate(QUESTION, max_tokens=20) == "yes"


@pytest.mark.reference
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "settings",
    [{"vocab_size": 258}, {"vocab_size": 258, "tie_embeddings": True}, {"vocab_size": 264, **NEOX}],
    ids=["padded", "tied", "spare rows"],
)
def test_stock_peft_and_transformers_give_the_same_ids_and_logits(tuning, tmp_path, settings):
    import peft
    import torch
    import transformers

    write_model(tmp_path / "base", **settings)
    end = {"content": "<|endoftext|>", "special": True, "normalized": False}
    amend(tmp_path / "base/tokenizer_config.json", added_tokens_decoder={"256": end})
    fit(tuning, LORA)
    expected = logits_of(tuning.out_dir, TOKENS)[..., :259]
    for kind, loader in {"hf": transformers.AutoModelForCausalLM, "peft": peft.AutoPeftModelForCausalLM}.items():
        folder = jaxlm.export(tuning.out_dir, tmp_path / kind, format=kind)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        assert tokenizer.apply_chat_template(QUESTION, return_dict=False) == [257, *b"user\n7?", 258, 10]
        assert transformers.GenerationConfig.from_pretrained(folder).eos_token_id == [256, 258]
        with torch.no_grad():
            logits = loader.from_pretrained(folder).eval()(torch.tensor(TOKENS)).logits
        np.testing.assert_allclose(logits[..., :259], expected, atol=1e-4)


@pytest.mark.reference
def test_jaxlm_loads_an_adapter_that_peft_saved_with_new_tokens(tmp_path):
    import peft
    import torch
    import transformers

    write_model(tmp_path / "base", vocab_size=257)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "base")
    tokenizer.add_tokens(list(CHATML), special_tokens=True)
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, task_type="CAUSAL_LM", init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path / "adapter")
    with torch.no_grad():
        expected = model.eval()(torch.tensor(TOKENS)).logits
    np.testing.assert_allclose(logits_of(tmp_path / "adapter", TOKENS), expected, atol=1e-4)
    assert open_model(str(tmp_path / "adapter")).tokenizer.encode(["".join(CHATML)])[0].tolist() == [257, 258]


def test_a_peft_adapter_that_resizes_only_one_table_is_refused(tmp_path):
    write_model(tmp_path / "base", vocab_size=257)
    base, folder = open_model(str(tmp_path / "base")), tmp_path / "adapter"
    folder.mkdir()
    shapes = {"blocks.mlp.up.lora_a": (2, 32, 4), "blocks.mlp.up.lora_b": (2, 4, 48), "embedding": (259, 32)}
    adapter = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    write_adapter(folder, base.family, base.config, adapter, 1.0, 0.0, base.location)
    shutil.copy(tmp_path / "base/tokenizer.json", folder)
    with pytest.raises(InputError, match=r"does not fit its base model: no weight matches model.embed_tokens"):
        open_model(str(folder)).check_weights()
