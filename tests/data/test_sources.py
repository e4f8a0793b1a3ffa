"""Which files and rows a source's name stands for: splits, globs, saved data sets, and what is said of the rest."""

import json
import logging
import os
import re
import shutil

import numpy as np
import pyarrow.ipc
import pytest

import jaxlm
from jaxlm.config.fields import override
from jaxlm.data.prepare import find_sources
from jaxlm.data.sources import find_source
from jaxlm.errors import InputError
from tests.data.chats import write_rows
from tests.data.support import byte_ids, data_config, dataset_of, stored_ids, write_jsonl, write_parquet
from tests.support import read_jsonl
from tests.test_compatibility import CONFIG, FORMAT_1


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def make(tmp_path):
    """Writes files, each of which holds its own path as its one document."""

    def write(paths, folder="d"):
        for name in paths.split():
            (path := tmp_path / folder / name).parent.mkdir(parents=True, exist_ok=True)
            if writer := {".jsonl": write_jsonl, ".parquet": write_parquet, ".arrow": write_arrow}.get(path.suffix):
                writer(path, [name])
            else:
                path.write_text(name)
        return tmp_path / folder

    return write


def write_arrow(path, texts):
    table = pyarrow.table({"text": texts})
    with pyarrow.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table)


def read(name, **options):
    return " ".join(find_source(str(name), **options).documents())


@pytest.mark.parametrize(
    ("train", "valid", "others"),
    [
        ("train-00000-of-00001.parquet", "test-00000-of-00001.parquet", ""),
        ("data/train-00000-of-00001-3fa9.parquet", "data/unseen-00000-of-00001-77b0.parquet", ""),
        ("my_train_0.jsonl my_train_1.jsonl", "my_dev.jsonl", "my_test.jsonl metadata.jsonl"),
        ("Train.jsonl", "Test.jsonl", ""),
        ("en/training/a.jsonl en/training/test_tubes.jsonl", "en/eval/a.jsonl", ""),
        ("split=train/0.parquet", "split=valid/0.parquet", "split=test/0.parquet"),
        ("training_data/train.jsonl", "training_data/val.jsonl", ""),
        ("train/a.jsonl", "test.jsonl", ""),
        ("trainset.jsonl", "devset.jsonl", "testset.jsonl"),
        ("TrainData.jsonl", "TestData.jsonl", ""),
        ("train(1).jsonl", "test(1).jsonl", ""),
        ("train.jsonl", "held_out.jsonl", ""),
        ("train.jsonl", "validate.jsonl", ""),
        ("data.jsonl", "test.jsonl", ""),
        ("wiki.train.txt", "wiki.valid.txt", "wiki.test.txt notes.txt"),
        ("train/1.txt train/2.txt", "test/1.txt", ""),
        ("train_en.txt", "test_en.txt", ""),
        ("news_train.txt", "test_wiki.txt", ""),
    ],
)
def test_train_trains_and_the_other_splits_are_named(make, warnings, train, valid, others):
    make(f"{train} {valid} {others}")
    assert read("d") == train
    assert all(name in warnings.text for name in f"{valid} {others} d#SPLIT".split())
    assert read("d", held_out=True) == valid
    every = sorted(f"{train} {valid} {others}".split())
    assert sorted(read("d#all").split()) == sorted(read("d", version=1).split()) == every


def test_a_split_can_be_named(make):
    make("train.jsonl dev.jsonl test.jsonl")
    assert read("d#test") == read("d/#test") == read("d/*.jsonl#test") == "test.jsonl"
    assert read("d#validation") == read("d#dev") == "dev.jsonl"
    assert read("d#train+dev") == "dev.jsonl train.jsonl"
    assert read("d#train", held_out=True) == "train.jsonl"
    with pytest.raises(InputError, match="d has no split 'tset', only validation, test, train"):
        read("d#tset")
    make("a.jsonl", "d#test")
    assert read("d#test") == "a.jsonl"


def test_a_folder_with_no_training_split(make, warnings):
    make("data.jsonl test.jsonl")
    assert (read("d"), read("d", held_out=True)) == ("data.jsonl", "test.jsonl")
    assert "test: 1 file (test.jsonl)" in warnings.text
    os.remove("d/data.jsonl")
    with pytest.raises(InputError, match="d has no train split; choose a split, as in d#test"):
        read("d")
    assert read("d", held_out=True) == read("d/test.jsonl") == read("d/*") == "test.jsonl"


@pytest.mark.parametrize(
    ("names", "warned"),
    [
        ("intro.md test-driven-design.md", ""),
        ("test-driven-design.md", ""),
        ("a.md b.md test-driven-design.md training-dogs.md", ""),
        ("intro.md test-plan.md training-notes.md", ""),
        ("a-test-of-faith.txt how-to-train-a-dog.txt", ""),
        ("test.txt valid.txt", "training on 2 files (test.txt, valid.txt) named like a test"),
        ("DevOps.jsonl contest.jsonl dataset.jsonl latest.jsonl train.jsonl", ""),
        ("corpus.txt test.txt", "training on 1 file (test.txt) named like a test"),
    ],
)
def test_a_title_is_not_a_split(make, warnings, names, warned):
    assert read(make(names)) == names
    assert warned in warnings.text if warned else not warnings.text


def test_a_mark_that_only_a_partitions_name_holds_is_named(make, warnings):
    make("label=False/0.parquet label=True/0.parquet")
    assert read("d/label=True") == "label=True/0.parquet"
    assert not warnings.text
    read("d")
    assert "the rows of 1 file (label=False/0.parquet) are not excluded" in warnings.text


def test_splits_that_a_glob_or_the_shell_names_are_read_with_a_warning(make, warnings):
    make("test.jsonl train.jsonl")
    assert read("d/*.jsonl") == "test.jsonl train.jsonl"
    assert "training on 1 file (test.jsonl) named like a test" in warnings.text
    find_sources(data_config("d/test.jsonl", "d/train.jsonl"))
    assert "data.train has test.jsonl, which is named like a test" in warnings.text


@pytest.mark.parametrize("names", [("train.bin", "val.bin"), ("web_train_000001.bin", "web_val_000000.bin")])
def test_token_files_have_splits(make, names):
    folder, ids = make("input.txt prepare.py"), byte_ids(["to train on", "held out"])
    for name, document in zip(names, ids, strict=True):
        np.array(document, "<u2").tofile(folder / name)
    sources = find_sources(data_config("d", valid="d"))
    assert [[file.name for file in source.files] for source in sources.train + sources.valid] == [[n] for n in names]


def test_one_folder_gives_both_the_training_and_the_validation_data(make, warnings):
    make("train.jsonl test.jsonl")
    dataset = dataset_of("d", valid="d")
    stores = {name: [ids.tolist() for ids in each.store.ids_by_document()] for name, each in dataset.tokenized.items()}
    assert stores == {"d": byte_ids(["train.jsonl"]), "d (held out)": byte_ids(["test.jsonl"])}
    assert "will be too low" not in warnings.text


@pytest.mark.slow
def test_a_run_that_an_earlier_release_started_resumes_on_all_its_splits(tmp_path, monkeypatch):
    """The losses are that release's, for the same rows in one file."""
    monkeypatch.chdir(copy := shutil.copytree(FORMAT_1, tmp_path / "copy"))
    lines = (copy / "notes.jsonl").read_bytes().splitlines(keepends=True)
    (copy / "notes").mkdir()
    (copy / "notes/test-00000-of-00001.jsonl").write_bytes(b"".join(lines[:5]))
    (copy / "notes/train-00000-of-00001.jsonl").write_bytes(b"".join(lines[5:]))
    config = override(CONFIG, {"data.train": "notes"})
    assert len(find_sources(config).train[0].files) == 1

    jaxlm.fit(override(config, {"train.stop_at": 6}))
    jaxlm.fit(config)

    losses = [row["loss"] for row in read_jsonl("run/metrics.jsonl")[5:]]
    assert losses == pytest.approx([4.896788, 4.825620, 4.816756, 4.615643], abs=1e-4)


def test_what_a_glob_names_is_read_and_what_is_passed_over_is_counted(make, caplog):
    caplog.set_level(logging.INFO, "jaxlm")
    make("ch1/README.md ch2/README.md index.md .drafts/a.md")
    assert read("d/**/*.md") == "ch1/README.md ch2/README.md index.md"
    assert read("d/.drafts/*.md") == read("d/.*/*.md") == ".drafts/a.md"
    assert not caplog.text
    assert read("d") == read("d/**/*.md", version=1) == "index.md"
    assert "skipped 3 files (ch1/README.md, ch2/README.md, .drafts)" in caplog.text


@pytest.mark.parametrize("folder", ["proj [old]", "lr[3e-4]", "what?", "a*b", "C#", "no #1"])
def test_a_path_that_exists_is_no_pattern(make, monkeypatch, folder):
    make("decoy.txt", "lr3"), make("decoy.txt", "whats"), make("decoy.txt", "aab")
    path = make("a.txt sub/b.txt", folder)
    assert read(folder) == read(f"{folder}/**/*.txt") == read(f"{folder}/*") == "a.txt sub/b.txt"
    monkeypatch.chdir(path)
    assert read("*.txt") == read("[ab].txt") == "a.txt"


def test_links_that_lead_nowhere_matter_only_if_they_are_data(make):
    folder = make("a.txt")
    for name, target in {".#a.txt": "me@host.1", ".loop": ".loop", "latest": "gone"}.items():
        (folder / name).symlink_to(target)
    assert read("d") == read("d/*.txt") == "a.txt"
    (folder / "b.txt").symlink_to("gone")
    for name in ("d", "d/*.txt", "d/b.txt"):
        with pytest.raises(InputError, match=r"b\.txt is a link to .*gone, which does not exist"):
            read(name)


def test_a_pipe_is_named_as_one(make):
    os.mkfifo(make("a.txt") / "pipe.jsonl")
    ends = os.pipe()
    for name in ("d", "d/pipe.jsonl", "d/*", f"/dev/fd/{ends[0]}"):
        with pytest.raises(InputError, match=r"is a pipe or a device.*save it to a file"):
            read(name)
    list(map(os.close, ends))


def save_to_disk(make, folder):
    path = make("data-00000-of-00002.arrow data-00001-of-00002.arrow cache-5e1f.arrow", folder)
    shards = [{"filename": f"data-0000{number}-of-00002.arrow"} for number in range(2)]
    (path / "state.json").write_text(json.dumps({"_data_files": shards, "_split": None}, indent=2))
    (path / "dataset_info.json").write_text("{}")
    write_arrow(path / shards[0]["filename"], [folder])
    return f"{folder} {shards[1]['filename']}"


def test_a_saved_dataset_is_its_shards(make):
    documents = save_to_disk(make, "d")
    assert read("d") == read("d/*") == read(".") == documents
    os.remove("d/data-00001-of-00002.arrow")
    with pytest.raises(InputError, match=r"state\.json lists data-00001-of-00002\.arrow, which is missing"):
        read("d")


def test_a_saved_dataset_dict_has_splits_of_any_name(make, tmp_path, warnings):
    splits = {name: save_to_disk(make, f"d/{name}") for name in ("train", "unsupervised", "test")}
    (tmp_path / "d/dataset_dict.json").write_text(json.dumps({"splits": list(splits)}))
    assert [read("d"), read("d#unsupervised"), read("d", held_out=True)] == list(splits.values())
    assert "unsupervised: 2 files" in warnings.text


@pytest.mark.parametrize(
    ("configs", "message"),
    [
        ("- data_files: a.jsonl", "each needs a config_name"),
        ("- config_name: [a", "cannot read the `configs`"),
        ("- {config_name: a, data_files: [{split: train}]}", "data_files must list paths"),
        ("- {config_name: a, data_files: b.jsonl}", "no data file for its split train: b.jsonl"),
    ],
)
def test_a_bad_readme_is_named(make, configs, message):
    (make("a.jsonl") / "README.md").write_text(f"---\nconfigs:\n{configs}\n---\n")
    with pytest.raises(InputError, match=re.escape(message)):
        read("d")


def test_a_readme_that_does_not_describe_the_files(make):
    (readme := make("a.jsonl") / "README.md").write_text("---\nconfigs:\n- en\n- de\n---\n")
    assert read("d") == "a.jsonl"
    readme.write_text("---\nconfigs:\n- {config_name: default, data_files: data/*}\n---\n")
    with pytest.raises(InputError, match=r"a glob such as 'd/\*'"):
        read("d")
    assert read("d/*") == "a.jsonl"


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_rows_that_name_their_split(tmp_path, warnings, name):
    splits = ["test", "train", "dev", "train", "other"]
    write_rows(tmp_path / "a.jsonl", [{"text": str(number), "split": split} for number, split in enumerate(splits)])
    (tmp_path / "a.csv").write_text("text,Split\n" + "".join(f"{n},{split}\n" for n, split in enumerate(splits)))
    write_parquet(tmp_path / "a.parquet", list("01234"), split=splits)
    assert stored_ids(dataset_of(name, valid=name)) == byte_ids("134")
    assert re.search(r"2 rows are excluded from training, .*its split is 'test'", warnings.text)
    assert "will be too low" not in warnings.text
    assert (read(name, held_out=True), read(f"{name}#validation")) == ("0 2 4", "2")
    assert read(f"{name}#all") == read(name, version=1) == "0 1 2 3 4"
    with pytest.raises(InputError, match=r"every row of .* is excluded from training, .*#all"):
        read(f"{name}#tset")


def test_rows_of_the_training_split_alone_can_be_scored(tmp_path, warnings):
    write_rows(tmp_path / "a.jsonl", [{"text": text, "split": "train"} for text in "ab"])
    assert read("a.jsonl", held_out=True) == "a b"
    find_sources(data_config("a.jsonl", valid="a.jsonl"))
    assert "will be too low" in warnings.text


def test_the_split_field_may_have_a_capital(tmp_path):
    write_rows(tmp_path / "a.jsonl", [{"text": split, "Split": split} for split in ("train", "test")])
    assert (read("a.jsonl"), read("a.jsonl", rename=["Split=ignore"])) == ("train", "train test")


def test_a_test_file_that_is_named_trains_whatever_its_rows_say(tmp_path):
    write_rows(tmp_path / "test.jsonl", [{"text": "a", "split": "test"}])
    assert read("test.jsonl") == "a"


def test_check_reads_both_splits_of_one_file(tmp_path, command):
    write_rows(
        tmp_path / "a.jsonl", [{"text": "a", "split": "train"}, *({"text": t, "split": "dev"} for t in ("b", 5))]
    )
    code, output, _ = command("prepare", data_config("a.jsonl", valid="a.jsonl"), "--check")
    assert (code, output.count("a.jsonl:3: the field 'text' holds int")) == (2, 1)


def test_text_beside_fields_called_chosen_and_rejected_is_text(tmp_path):
    write_rows(tmp_path / "a.jsonl", [{"text": "a", "chosen": True, "rejected": False}])
    assert read("a.jsonl") == "a"


def test_conversations_that_name_their_split(tmp_path):
    write_rows(tmp_path / "a.jsonl", [{"prompt": "q", "completion": s, "split": s} for s in ("test", "train")])
    (tokenized,) = dataset_of("a.jsonl", chat_template="plain").tokenized.values()
    assert (tokenized.store.documents, tokenized.stats.rows) == (1, {"excluded": 1})


def test_a_wrong_field_lists_every_column_even_beside_a_split(tmp_path):
    write_parquet(tmp_path / "a.parquet", ["a"], split=["train"])
    with pytest.raises(InputError, match="no field 'body'; found 'text', 'split'"):
        read("a.parquet", text_field="body")


def test_text_that_is_marked_as_not_to_be_trained(tmp_path, command):
    marks = [{"weight": 0}, {"train": False}, {"weight": 1}, {"label": 0}, {"labels": [0, 3]}, {"role": "editor"}]
    write_rows(tmp_path / "a.jsonl", [{"text": str(number)} | mark for number, mark in enumerate(marks)])
    assert read("a.jsonl") == "2 3 4 5"
    assert read("a.jsonl", version=1) == "0 1 2 3 4 5"
    assert stored_ids(dataset_of("a.jsonl")) == byte_ids("2345")
    assert stored_ids(dataset_of("a.jsonl", rename="weight=ignore")) == byte_ids("02345")
    code, output, messages = command("prepare", data_config("a.jsonl"), "--check")
    assert (code, output, "2 rows are excluded from training" in messages) == (0, "No bad rows.\n", True)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"text": "b", "labels": [-100, 7]}, "the field 'labels' masks some tokens"),
        ({"text": "b", "completion_mask": [0, 1]}, "the field 'completion_mask' masks some tokens"),
        ({"content": "b", "role": "user"}, "the row is one message"),
        ({"text": "b", "role": "prompter"}, "the row is one message"),
    ],
)
def test_text_that_is_meant_to_be_masked_is_refused_with_a_fix(tmp_path, row, cause):
    write_rows(tmp_path / "a.jsonl", [{"text": "a"}, row])
    with pytest.raises(InputError, match=f"a.jsonl:2: {cause}") as refused:
        read("a.jsonl")
    fix = re.search(r"--data.rename (\S+)", str(refused.value))[1]
    assert read("a.jsonl", rename=[fix]) == read("a.jsonl", version=1) == "a b"


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_bare_messages_are_not_taken_for_text(tmp_path, name):
    messages = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    (tmp_path / "a.json").write_text(json.dumps(messages))
    write_rows(tmp_path / "a.jsonl", messages)
    with pytest.raises(InputError, match="message"):
        find_source(name)
    assert read(name, text_field="content") == read(name, version=1) == "q a"


def test_prepare_names_the_files_and_the_fields_that_it_left_out(make, command):
    folder = make("test.jsonl README.md photo.png")
    write_parquet(folder / "train-0.parquet", ["some text"], title=["t"], content=["c"])
    (folder / "train-1.csv").write_text("Text,Author\nmore text,me\n")
    chats = write_rows(folder.parent / "chats.jsonl", [{"prompt": "q", "completion": "a", "context": "c"}])
    code, output, messages = command("prepare", data_config("d", chats.name, chat_template="plain"))
    assert code == 0
    assert "d: fields left out: 'Author', 'content', 'title'\n" in output
    assert "chats.jsonl: fields left out: 'context'\n" in output
    assert all(name in messages for name in ("test.jsonl", "README.md", "photo.png"))


def test_a_terminal_escape_in_a_name_or_a_document_is_spelled_out(tmp_path, command):
    write_jsonl(tmp_path / "a\x1b[2J.jsonl", ["some \x1b[2J text", ""])
    for name in ("prepare", "inspect"):
        code, output, _ = command(name, data_config("a\x1b[2J.jsonl"))
        assert (code, "\x1b" in output, r"\x1b[2J" in output) == (0, False, True)


def test_a_tokenizer_with_more_tokens_than_the_table_names_the_flag_that_works(make, command):
    config = data_config(make("some-text.txt"), changes={"model.vocab_size": 200})
    code, _, messages = command("prepare", config)
    assert (code, messages.split()[-2:]) == (2, ["--model.vocab_size", "257"])
    assert command("prepare", config, *messages.split()[-2:])[0] == 0
