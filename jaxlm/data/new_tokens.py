"""`data.add_tokens`: extending a tokenizer with special tokens. `formats/resized_model.py` gives them their rows."""

import json
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from jaxlm.data.records import NOT_UTF8, text_problem
from jaxlm.data.tokenizer import JsonTokenizer, Tokenizer
from jaxlm.data.tokenizer_files import SETTINGS_FILE, SPEC_FILE, added_token, settings_file
from jaxlm.errors import InputError, refuse

_SEPARATOR = re.compile(r"\s|[>\]],")  # several tokens in one argument


def with_tokens(tokenizer: Tokenizer, tokens: Sequence[str]) -> Tokenizer:
    """`tokenizer` with `tokens` as special tokens, or itself if it has them all. Every old id keeps its meaning.

    As in `transformers`, a token that is in the ordinary vocabulary keeps its id, and the others take the next ones.
    """
    refuse(token_problems(tokens))
    if not (lacking := missing_tokens(tokenizer, tokens)):
        return tokenizer
    old = tokenizer.as_json
    known = old.vocabulary
    # A byte-level vocabulary spells single bytes with letters such as é, whose own text has other ids.
    refuse(
        f"data.add_tokens: the vocabulary already uses {token} to spell other text; choose a name such as <|{token}|>"
        for token in lacking
        if token in known and old.decode_with_special_tokens([known[token]]) != token
    )
    fresh = (token for token in lacking if token not in known)
    ids = known | {token: index for index, token in enumerate(fresh, old.vocab_size)}
    entries = [added_token(token, ids[token]) for token in lacking]

    spec, settings = json.loads(old.files[SPEC_FILE]), json.loads(old.files[SETTINGS_FILE])
    spec["added_tokens"] = sorted([*spec["added_tokens"], *entries], key=lambda entry: entry["id"])
    files = {**old.files, SPEC_FILE: json.dumps(spec, ensure_ascii=False).encode()}
    if "added_tokens_decoder" in settings:  # `transformers` reads this list in place of the spec's
        for entry in map(dict, entries):
            settings["added_tokens_decoder"][str(entry.pop("id"))] = entry
        files[SETTINGS_FILE] = settings_file(settings)
    extended = JsonTokenizer(files)
    if extended.vocabulary != ids:  # `tokenizers` numbers added tokens by counting the others
        raise InputError("data.add_tokens: this tokenizer's ids have gaps, so a new token would take an old one's id")
    return extended


def missing_tokens(tokenizer: Tokenizer, tokens: Iterable[str]) -> list[str]:
    """Those of `tokens` that are not among the tokenizer's added tokens."""
    return [token for token in tokens if token not in tokenizer.as_json.added_tokens.values()]


def token_problems(tokens: Sequence[str]) -> Iterator[str]:
    for token, count in Counter(tokens).items():
        if not token.strip():
            yield f"data.add_tokens has an empty token; put each in single quotes, as in {as_flag(['<|im_end|>'])}"
        elif text_problem(token) == NOT_UTF8:
            yield f"data.add_tokens: {token!r} is not UTF-8 text"
        elif _SEPARATOR.search(token):
            separate = as_flag(re.findall(r"[^\s,]+", token))
            yield f"data.add_tokens: {token!r} is not one token; give each by itself, as in {separate}"
        elif count > 1:
            yield f"data.add_tokens names {token} twice"


def as_flag(tokens: Iterable[str]) -> str:
    """The flag that adds `tokens`, quoted for a shell."""
    return shlex.join(["--data.add_tokens", *tokens])
