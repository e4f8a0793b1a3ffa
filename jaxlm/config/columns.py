"""The fields (columns) of a row of data that jaxlm reads. `data.rename` maps a data set's own names to these."""

from collections.abc import Iterator, Sequence

TEXT_FIELDS = ("text", "content")
MESSAGE_FIELDS = ("messages", "interactions", "conversations")
CHAT_FIELDS = (
    *MESSAGE_FIELDS,
    *("prompt", "completion", "instruction", "input", "output", "history", "system", "tools", "only_last"),
)
QUESTION_FIELDS = ("question", "problem", "instruction")  # for DPO and GRPO: a prompt that is a user's message
SWITCH_FIELDS = ("weight", "loss_weight", "loss_mask", "train", "training")  # false excludes a row or a turn
ROW_SWITCHES = (*SWITCH_FIELDS, "label", "kto_tag")  # false excludes a whole conversation
MASK_FIELDS = ("labels", "completion_mask", "assistant_masks")
MEDIA_FIELDS = ("image", "images", "video", "videos", "audio", "audios")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking", "tool_plan")
NEWER_CHAT_FIELDS = (  # read from reader version 2 on
    *(*SWITCH_FIELDS, *MASK_FIELDS, *MEDIA_FIELDS),
    *("label", "kto_tag", "chosen", "rejected", "functions", "documents", "chat_template_kwargs"),
)
_FIELDS_OF_A_MESSAGE = (
    *("role", "content", "tool_calls", "tool_call_id", "function_call", "name", "loss", "masked"),
    *REASONING_FIELDS,
)
IGNORE = "ignore"  # renaming a field to this leaves it out


def renaming(pairs: Sequence[str]) -> dict[str, str]:
    """`data.rename` as a mapping from the data set's names to jaxlm's."""
    return dict(pair.rpartition("=")[::2] for pair in pairs)


def rename_problems(setting: str, pairs: Sequence[str]) -> Iterator[str]:
    known = (*CHAT_FIELDS, *NEWER_CHAT_FIELDS, *_FIELDS_OF_A_MESSAGE, "question", "answer", IGNORE)
    for theirs, ours in renaming(pairs).items():
        if not theirs:
            yield f"{setting} takes pairs such as question=prompt, not {ours!r}"
        elif ours not in known:
            yield f"{setting} gives {theirs} the name {ours!r}, which is unknown; use one of {', '.join(known)}"
    if len(renaming(pairs)) < len(pairs) and all("=" in pair for pair in pairs):
        yield f"{setting} names a field twice"
