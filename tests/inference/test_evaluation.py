import json
import math

import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxlm
from jaxlm.cli import main
from jaxlm.data.store import TokenSpan, write_token_file
from tests.formats.support import logits_of, write_model
from tests.support import run_jaxlm

TEXTS = ["a", "the café", "x" * 16, "a document that is longer than two rows", "日本"]
DOCUMENTS = [[*text.encode(), 256] for text in TEXTS]


@pytest.fixture(autouse=True)
def two_devices(use_devices):
    use_devices(2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_model(folder, vocab_size=257)
    return folder


@pytest.fixture(scope="module")
def nats(folder):
    """Each document's, from the full logits of each run of 16 targets on its own."""
    parts = [(number, ids[at : at + 17]) for number, ids in enumerate(DOCUMENTS) for at in range(0, len(ids) - 1, 16)]
    log_chances = np.asarray(jax.nn.log_softmax(logits_of(folder, [(ids + [0] * 17)[:17] for _, ids in parts])))
    sums = [-row[np.arange(len(ids) - 1), ids[1:]].sum() for row, (_, ids) in zip(log_chances, parts, strict=True)]
    return np.bincount([number for number, _ in parts], sums)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def test_each_document_is_scored_alone_also_after_generating(folder, nats):
    model = jaxlm.load(folder)
    before = model.generate("a", max_tokens=4)
    scores = model.score(TEXTS, seq_len=16)
    assert [score.tokens for score in scores] == [len(text.encode()) for text in TEXTS]
    np.testing.assert_allclose([score.nats for score in scores], nats, rtol=1e-5)
    assert model.generate("a", max_tokens=4) == before


@pytest.mark.slow
def test_bfloat16_is_near_float32_but_not_it(folder, nats):
    model = jaxlm.load(folder, precision="bfloat16")
    assert 1e-6 < abs(model.score(TEXTS[3], seq_len=16).nats / nats[3] - 1) < 2e-2
    assert model.generate("the", max_tokens=2) == jaxlm.load(folder).generate("the", max_tokens=2)


@pytest.mark.parametrize("name", ["data.jsonl", "data.bin"])
def test_eval_reports_text_and_token_files_alike(folder, nats, tmp_path, capsys, name):
    write_rows(tmp_path / "data.jsonl", [{"text": text} for text in TEXTS])
    write_token_file(str(tmp_path / "data"), (TokenSpan(np.array(ids), np.equal(ids, 256)) for ids in DOCUMENTS), 257)
    assert main(["eval", str(folder), "--data", str(tmp_path / name), "--seq_len", "16", "--json"]) == 0
    size = len("".join(TEXTS).encode())
    loss = nats.sum() / size
    expected = {"loss": loss, "perplexity": math.exp(loss), "bits_per_byte": loss / math.log(2), "tokens": size}
    expected |= {"tokens_per_character": size / len("".join(TEXTS)), "documents": len(TEXTS)}
    assert json.loads(capsys.readouterr().out) == pytest.approx(expected, rel=1e-4)


def test_eval_counts_the_rows_that_it_skips(folder, tmp_path, capsys):
    data = write_rows(tmp_path / "data.jsonl", [{"text": "a"}, {"text": None}])
    assert main(["eval", str(folder), "--data", data, "--seq_len", "16", "--bad_rows", "skip"]) == 0
    assert "1 bad row was skipped" in capsys.readouterr().err


def test_rows_longer_than_the_context_are_refused(folder, text_file, capsys):
    assert main(["eval", str(folder), "--data", str(text_file), "--seq_len", "513"]) == 2
    assert "context of 512" in capsys.readouterr().err


@pytest.mark.reference
def test_tasks_equal_the_harness_on_transformers(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # or `datasets` reports each load to a server
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    # Only letters can be the likeliest token, so that a right answer can be spelt as text.
    folder = tmp_path / "model"
    write_model(folder, vocab_size=257, context_length=32)
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    letters = np.isin(np.arange(257), range(97, 123))
    tensors["lm_head.weight"] = tensors["lm_head.weight"] * letters[:, None]
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    answers = [*jaxlm.load(folder).generate(TEXTS[:3], max_tokens=3), "no", "never"]
    rows = [{"q": q, "a": a, "options": ["cat", "dog", a]} for q, a in zip(TEXTS, answers, strict=True)]
    data = {"data_files": {"test": write_rows(tmp_path / "rows.jsonl", rows)}, "cache_dir": str(tmp_path / "cache")}
    common = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "target_delimiter": ""}
    common |= {"doc_to_text": "q", "doc_to_target": "a"}
    kinds = {
        "loglikelihood": {},
        "multiple_choice": {"doc_to_choice": "options", "doc_to_target": 2},
        "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "q"},
        "generate_until": {"generation_kwargs": {"until": ["\n"], "max_gen_toks": 3, "do_sample": False}},
    }
    for kind, settings in kinds.items():
        (tmp_path / f"{kind}.yaml").write_text(json.dumps({"task": kind, "output_type": kind, **common, **settings}))
    tasks = [str(tmp_path / f"{kind}.yaml") for kind in kinds]

    result = run_jaxlm("eval", folder, "--json", "--tasks", *tasks, HF_HUB_OFFLINE="1")
    assert result.returncode == 0, result.stderr
    ours, peer = json.loads(result.stdout), HFLM(str(folder), device="cpu")
    theirs = simple_evaluate(peer, tasks=tasks, task_manager=TaskManager(include_defaults=False), bootstrap_iters=0)
    for kind in kinds:
        metrics = {name: x for name, x in theirs["results"][kind].items() if "," in name and "stderr" not in name}
        assert metrics
        assert {name: ours[kind][name] for name in metrics} == pytest.approx(metrics, rel=1e-3)
    assert ours["loglikelihood"]["acc,none"] == ours["generate_until"]["exact_match,none"] == 0.6


@pytest.mark.reference
@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 1, "length_penalty": 2, "until": "\n"},
        {"top_p": 0.9, "top_k": 5, "min_p": 0.1},
        {"do_sample": False, "temperature": 0.7, "repetition_penalty": 1.0},
        {"temperature": 0.7, "top_p": 0.9, "top_k": -1, "max_completion_tokens": 9},
        {"max_gen_toks": 3, "max_new_tokens": 5, "max_tokens": None},
    ],
)
def test_generation_arguments_mean_what_the_harness_makes_of_them(options):
    from lm_eval.models.utils import normalize_gen_kwargs

    from jaxlm.inference.harness import _sampling

    ours, theirs = _sampling(options), normalize_gen_kwargs(options)
    assert ours.temperature == (theirs["temperature"] if theirs["do_sample"] else 0)
    assert (ours.max_tokens, list(ours.stop)) == (theirs["max_gen_toks"], theirs["until"])
    with pytest.raises(jaxlm.JaxlmError, match="num_beams: 4 in a task's generation_kwargs is not supported"):
        _sampling(options | {"num_beams": 4})


@pytest.mark.reference
def test_stop_ends_a_generation_as_until_does():
    from jaxlm.inference.harness import _sampling

    assert _sampling({"stop": "Q:", "until": ["\n\n"]}).stop == ("\n\n", "Q:")


def test_eval_takes_the_flags_that_messages_about_data_name(folder, tmp_path, capsys):
    data = write_rows(tmp_path / "rows.unknown", [{"prompt": "a", "completion": "b"}])
    flags = ["--data.format", "jsonl", "--data.chat_template", "plain", "--seq_len", "16", "--json"]
    assert main(["eval", str(folder), "--data", data, *flags]) == 0
    assert json.loads(capsys.readouterr().out)["documents"] == 1
