"""Each file and setting of a Hugging Face tokenizer is honoured or refused."""

import functools
import json

import pytest

from jaxlm.data.tokenizer import SentencePieceTokenizer, open_tokenizer
from jaxlm.data.tokenizer_files import END_OF_TEXT, added_token, bos_post_processor, byte_spec
from jaxlm.errors import InputError
from tests.data.support import dataset_of
from tests.data.test_tokenizer import ids, trained, write
from tests.support import published

TEXTS = ["a <turn> b<turn>c", " the parser</s>x", "[PAD]ab<mask>", "<turn>"]
PLAIN = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END_OF_TEXT}
LLAMA = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": False}
TURN = {"tokenizer": byte_spec() | {"added_tokens": [added_token(END_OF_TEXT, 256), added_token("<turn>", 257)]}}

pieces = functools.cache(trained)

# By name: the SentencePiece recipe if any, the JSON files, a text, and the ids that it must end with.
FOLDERS = {
    "added_tokens.json": (None, {"added_tokens": {"<turn>": 257}}, "a<turn>", [97, 257]),
    "added to pieces": ("llama", {"added_tokens": {"<turn>": 600}, "tokenizer_config": LLAMA}, "a<turn>", [600]),
    "added to plain pieces": ("jaxlm", {"added_tokens": {"<turn>": 600}}, "a<turn>", [600]),
    "user's symbols": ("symbols", {"tokenizer_config": LLAMA}, "a<mask>", [3]),
    "new pad token": (None, {"tokenizer_config": PLAIN | {"pad_token": "[PAD]"}}, "[PAD]", [257]),
    "extra list": (None, {"special_tokens_map": {"additional_special_tokens": ["<turn>"]}}, "<turn>", [257]),
    "extra by name": (None, {"tokenizer_config": PLAIN | {"extra_special_tokens": {"a_token": "ab"}}}, "ab", [257]),
    "flags of the settings": (
        None,
        TURN | {"tokenizer_config": PLAIN | {"added_tokens_decoder": {"257": {"content": "<turn>", "lstrip": True}}}},
        "a <turn>",
        [97, 257],
    ),
    "stale id of a known token": (
        None,
        TURN | {"tokenizer_config": PLAIN | {"added_tokens_decoder": {"9000": {"content": "<turn>"}}}},
        "<turn>",
        [257],
    ),
    "superseded": (
        None,
        {"added_tokens": {"ab": 257}, "tokenizer_config": PLAIN | {"added_tokens_decoder": {}}},
        "ab",
        [97, 98],
    ),
    "code beside a stock class": (
        None,
        {"tokenizer_config": PLAIN | {"auto_map": {"AutoTokenizer": ["code.Own", None]}}},
        "a",
        [97],
    ),
    "prefix space": (
        None,
        {"tokenizer_config": {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}},
        "a",
        [32, 97],
    ),
}


def write_folder(folder, recipe, files):
    if recipe:
        (folder / "tokenizer.model").write_bytes(pieces(recipe))
        return write(folder, **{"tokenizer_config": {"tokenizer_class": PLAIN["tokenizer_class"]}} | files)
    return write(folder, **{"tokenizer": byte_spec(), "tokenizer_config": PLAIN} | files)


@pytest.mark.parametrize("name", FOLDERS)
def test_every_file_counts(tmp_path, name):
    recipe, files, text, end = FOLDERS[name]
    tokenizer = open_tokenizer(write_folder(tmp_path, recipe, files))
    assert ids(tokenizer.encode([text]))[0][-len(end) :] == end
    assert tokenizer.vocab_size <= 601


@pytest.mark.reference
@pytest.mark.parametrize("name", FOLDERS)
def test_every_file_gives_the_ids_of_transformers(tmp_path, name):
    from transformers import AutoTokenizer

    folder = write_folder(tmp_path, *FOLDERS[name][:2])
    assert ids(open_tokenizer(folder).encode(TEXTS)) == AutoTokenizer.from_pretrained(folder)(TEXTS).input_ids


@pytest.mark.reference
@pytest.mark.parametrize("model_type", ["mistral", "mixtral", "phi3"])
def test_some_models_take_their_file_as_it_is_whatever_class_it_names(tmp_path, model_type):
    from transformers import AutoTokenizer

    spec = json.loads(SentencePieceTokenizer(pieces("llama")).as_json.files["tokenizer.json"])
    folder = write(tmp_path, tokenizer=spec, tokenizer_config=LLAMA, config={"model_type": model_type})
    assert ids(open_tokenizer(folder).encode(TEXTS)) == AutoTokenizer.from_pretrained(folder)(TEXTS).input_ids


@pytest.mark.reference
@pytest.mark.parametrize(
    ("model_type", "name"), [("gemma3", "Gemma"), ("qwen3_5", "Qwen3_5"), ("qwen3_moe", "Qwen2"), ("olmoe", "GPTNeoX")]
)
def test_what_a_familys_own_class_saves_gives_its_ids(tmp_path, model_type, name):
    import transformers

    untrained = getattr(transformers, f"{name}Tokenizer")(add_bos_token=name == "Gemma")
    untrained.train_new_from_iterator(TEXTS * 3, 300).save_pretrained(tmp_path)
    folder, texts = write(tmp_path, config={"model_type": model_type}), [*TEXTS, "  the  parser 12 e\u0301"]
    ours, theirs = open_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    assert (ids(ours.encode(texts)), ours.eos_id) == (theirs(texts).input_ids, theirs.eos_token_id)


@pytest.mark.reference
def test_smollm2_keeps_the_digit_splitter_that_transformers_drops():
    from tokenizers import Tokenizer
    from transformers import AutoTokenizer

    name, text = published("HuggingFaceTB/SmolLM2-135M"), "x  1"
    ours = open_tokenizer(name)
    (encoded,) = ids(ours.encode([text]))
    assert encoded == Tokenizer.from_str(ours.files["tokenizer.json"].decode()).encode(text).ids
    assert encoded != AutoTokenizer.from_pretrained(name)(text).input_ids


@pytest.mark.reference
@pytest.mark.parametrize("model_type", ["gpt2", "gpt_neox", "qwen2", "qwen3"])
def test_a_folder_that_names_no_class_has_that_of_its_model_type(tmp_path, model_type):
    from transformers import AutoTokenizer

    folder = write(tmp_path, tokenizer=byte_spec(), config={"model_type": model_type})
    ours, theirs = (
        json.loads(open_tokenizer(folder).files["tokenizer_config.json"]),
        AutoTokenizer.from_pretrained(folder),
    )
    assert (ours.get("bos_token"), ours.get("unk_token")) == (theirs.bos_token, theirs.unk_token)


def test_the_older_map_of_special_tokens_wins_and_templates_may_be_an_object(tmp_path):
    settings = PLAIN | {"chat_template": {"default": "one", "tool_use": "two"}}
    files = TURN | {"tokenizer_config": settings, "special_tokens_map": {"eos_token": {"content": "<turn>"}}}
    tokenizer = open_tokenizer(write_folder(tmp_path, None, files))
    assert (tokenizer.eos_id, tokenizer.chat_templates) == (257, settings["chat_template"])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"tokenizer": byte_spec() | {"post_processor": bos_post_processor(END_OF_TEXT, 9000)}}, "the id 9000"),
        ({"added_tokens": {"<turn>": 300}}, "<turn> the id 300, but the next free id is 257"),
        ({"added_tokens": {"<turn>": 256}}, "<turn> the id 256"),
        (
            {"tokenizer_config": {"split_special_tokens": True}},
            "split_special_tokens in tokenizer_config.json is not supported",
        ),
        ({"tokenizer_config": {"fast_tokenizer_files": ["tokenizer.4.0.json"]}}, "fast_tokenizer_files"),
        ({"tokenizer_config": {"auto_map": {"AutoTokenizer": ["code.Own", None]}}}, "own code"),
        ({"tokenizer_config": {"auto_map": ["code.Own", None]}}, "own code"),
        ({"tokenizer_config": {"auto_map": ["code.Own", None], "tokenizer_class": "Own"}}, "own code"),
        ({"tokenizer_config": {"fix_mistral_regex": True}, "config": {"model_type": "mistral"}}, "fix_mistral_regex"),
        ({"tokenizer_config": {"added_tokens_decoder": ["<turn>"]}}, "malformed"),
        ({"generation_config": {"eos_token_id": "</s>"}}, "eos_token_id must be an id"),
    ],
)
def test_what_cannot_be_honoured_is_named(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        open_tokenizer(write_folder(tmp_path, None, files))


def test_code_for_another_class_than_the_tokenizer_is_no_obstacle(tmp_path):
    files = {"tokenizer_config": {"auto_map": {"AutoProcessor": "code.Own"}}}
    tokenizer = open_tokenizer(write_folder(tmp_path, None, files))
    assert tokenizer.decode(tokenizer.encode(["ferry"])[0]) == "ferry"


def test_other_vocabularies_are_named_with_the_way_to_convert_them(tmp_path):
    with pytest.raises(InputError, match=r"vocab\.json.*save_pretrained"):
        open_tokenizer(write(tmp_path, vocab={"a": 0}))
    with pytest.raises(InputError, match="as T5Tokenizer would"):
        open_tokenizer(write_folder(tmp_path, "llama", {"tokenizer_config": {"tokenizer_class": "T5Tokenizer"}}))


OLD_FILES = {
    "added_tokens": {"<turn>": 257},
    "special_tokens_map": {"pad_token": {"content": "[PAD]"}},
    "tokenizer_config": PLAIN | {"split_special_tokens": True},
}


def test_version_1_reads_a_folder_as_the_first_release_did(tmp_path, text_file):
    tokenizer = dataset_of(text_file, tokenizer=write_folder(tmp_path, None, OLD_FILES), reader_version=1).tokenizer
    assert (tokenizer.vocab_size, tokenizer.fingerprint) == (257, "a584a432b11142fc17209d95ec8a3d60")
