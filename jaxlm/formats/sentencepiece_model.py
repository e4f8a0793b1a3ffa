"""A `tokenizer.json` that imitates SentencePiece, as the SentencePiece model that it imitates.

llama.cpp and its converter need each piece's score. A `tokenizer.json` has only merges, whose order gives them back.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, Literal

from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

from jaxlm.data.tokenizer import Tokenizer
from jaxlm.data.tokenizer_files import SENTENCEPIECE_FILE, SPEC_FILE, Spec, model_vocabulary

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
Piece = ModelProto.SentencePiece
Prefix = Literal["never", "first", "always", "dummy"]
"""Where a space is added. `dummy` adds one before a text and after each special token. Metaspace's `always` does so
unless a space is there already, and its `first` does that only before a text."""

_ESCAPE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
_DUMMY_PREFIX = {"type": "Prepend", "prepend": SPACE}
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
_LITERAL = r"(?:\\\W|[^\\|.^$*+?()\[\]{}])+"  # what `re.escape` makes of a text


def spec_of(tokenizer: Tokenizer) -> Spec:
    return dict(json.loads(tokenizer.as_json.files[SPEC_FILE]))


def steps_of(spec: Spec, stage: Literal["normalizer", "pre_tokenizer"]) -> list[Spec]:
    """The steps of a stage, which may be missing, one step or a sequence."""
    step = spec.get(stage)
    return step.get(f"{stage.replace('_', '')}s", [step]) if step else []


def merges_of(spec: Spec) -> list[tuple[str, ...]]:
    return [tuple(merge.split(" ") if isinstance(merge, str) else merge) for merge in spec["model"]["merges"]]


def space_prefix(spec: Spec) -> Prefix:
    for step in steps_of(spec, "pre_tokenizer"):
        if step["type"] == "Metaspace":
            return step.get("prepend_scheme") or ("always" if step.get("add_prefix_space", True) else "never")
    return "dummy" if _DUMMY_PREFIX in steps_of(spec, "normalizer") else "never"


def sentencepiece_model(tokenizer: Tokenizer) -> Any:
    """The tokenizer as a `ModelProto`, with its added tokens. Raises ValueError if there is none that splits alike."""
    if SENTENCEPIECE_FILE in tokenizer.files and SPEC_FILE not in tokenizer.files:
        return ModelProto.FromString(tokenizer.files[SENTENCEPIECE_FILE])
    spec = spec_of(tokenizer)
    if "merges" not in spec["model"]:
        raise ValueError(f"it is {spec['model'].get('type')}, and not BPE")
    ids = model_vocabulary(spec) | {token["content"]: token["id"] for token in spec["added_tokens"]}
    if "<0x09>" not in ids and "\t" in ids:  # `transformers` renamed it in Gemma 2's vocabulary
        ids["<0x09>"] = ids.pop("\t")
    if not (spec["model"].get("byte_fallback") and ids.keys() >= set(_BYTES)):
        raise ValueError("it is neither byte-level BPE nor SentencePiece's BPE with byte fallback")
    scores = _scores(merges_of(spec))
    kinds = dict.fromkeys(_BYTES, Piece.BYTE) | dict.fromkeys(_user_symbols(spec), Piece.USER_DEFINED)
    for token in spec["added_tokens"]:
        if token["special"]:
            kinds[token["content"]] = Piece.CONTROL
        elif not (SPACE in token["content"] and token["content"] in scores):  # Gemma's runs of spaces are merged
            kinds[token["content"]] = Piece.USER_DEFINED
    if unknown := spec["model"].get("unk_token"):
        kinds[unknown] = Piece.UNKNOWN
    _check_merges(spec, ids.keys() - kinds.keys())

    model = ModelProto()
    by_id = {index: piece for piece, index in ids.items()}
    for index in range(tokenizer.vocab_size):
        piece = by_id.get(index, f"[PAD{index}]")
        kind = kinds.get(piece, Piece.NORMAL) if index in by_id else Piece.UNUSED
        model.pieces.add(piece=piece, score=scores.get(piece, 0), type=kind)
    trainer, rules = model.trainer_spec, model.normalizer_spec
    trainer.model_type, trainer.byte_fallback, trainer.vocab_size = trainer.BPE, True, tokenizer.vocab_size
    for role in ("bos", "eos", "unk"):
        if (piece := tokenizer.special_tokens.get(f"{role}_token", "")) in ids:
            setattr(trainer, f"{role}_piece", piece)
            setattr(trainer, f"{role}_id", ids[piece])
    rules.name, rules.remove_extra_whitespaces, rules.add_dummy_prefix = (
        "identity",
        False,
        space_prefix(spec) != "never",
    )
    return model


def _scores(merges: list[tuple[str, ...]]) -> dict[str, int]:
    """An earlier merge makes a piece with a higher score. Pieces whose merges interleave had equal scores."""
    last_rank = {"".join(merge): rank for rank, merge in enumerate(merges)}
    scores, score, tied_until = {}, 0, -1
    for rank, piece in enumerate(map("".join, merges)):
        score -= rank > tied_until
        scores[piece], tied_until = score, max(tied_until, last_rank[piece])
    return scores


def _check_merges(spec: Spec, pieces: set[str]) -> None:
    """SentencePiece joins any two neighbours that make a piece, where BPE joins only those that it lists."""
    listed = set(merges_of(spec))
    for piece in sorted(pieces):
        for left, right in ((piece[:cut], piece[cut:]) for cut in range(1, len(piece))):
            if left in pieces and right in pieces and (left, right) not in listed:
                raise ValueError(f"it has no merge of {left!r} and {right!r}, which SentencePiece would join")


def _user_symbols(spec: Spec) -> Iterator[str]:
    """The texts that are cut out before merging. Raises ValueError for any step that SentencePiece lacks."""
    normalizers = steps_of(spec, "normalizer")
    if others := [step["type"] for step in normalizers if step not in (_ESCAPE_SPACES, _DUMMY_PREFIX)]:
        raise ValueError(f"it normalizes text ({', '.join(others)})")
    escapes_spaces = _ESCAPE_SPACES in normalizers
    for step in steps_of(spec, "pre_tokenizer"):
        pattern = step.get("pattern", {})
        if step["type"] == "Metaspace" and step["replacement"] == SPACE and not step.get("split", True):
            escapes_spaces = True
        elif step.get("behavior") == "Isolated" and re.fullmatch(
            rf"{_LITERAL}(\|{_LITERAL})*", pattern.get("Regex", "")
        ):
            yield from (re.sub(r"\\(\W)", r"\1", symbol) for symbol in re.findall(_LITERAL, pattern["Regex"]))
        elif not (escapes_spaces and pattern == {"String": " "}):  # Gemma splits at spaces when none is left
            raise ValueError(f"it splits text before merging ({step['type']})")
    if not escapes_spaces:
        raise ValueError(f"it does not write spaces as {SPACE}")
