"""Noticing that a frozen model has never learned the special tokens of its chat template.

No one pattern in the embedding table marks such a token in every model, so the model itself is asked. Training has
only ever pushed its probability down, and the model predicts it worse than chance even where it belongs.
"""

import logging
import math
import statistics

from jaxlm.data.chat.rows import ChatRows
from jaxlm.data.dataset import Dataset
from jaxlm.inference.scoring import Scorer
from jaxlm.model.weights import Params
from jaxlm.training.state import Program

log = logging.getLogger(__name__)


def warn_of_unlearned_chat_tokens(program: Program, corpus: Dataset, scorer: Scorer, params: Params) -> None:
    names, config = corpus.chat_tokens, program.config.model
    if not names or ("embedding" if config.tie_embeddings else "head") in program.trained:
        return
    rows = [table[0] for table in corpus.train.values() if isinstance(table, ChatRows)]
    every_target = [row._replace(weights=(row.segments > 0).astype(row.weights.dtype)) for row in rows]
    losses: dict[int, list[float]] = {}
    for row, (nats, *_) in zip(rows, scorer.by_token(params, every_target, range(len(rows))), strict=True):
        for token in names.keys() & set(row.targets[row.segments > 0].tolist()):
            losses.setdefault(token, []).extend(nats[(row.targets == token) & (row.segments > 0)])
    unlearned = [token for token in sorted(losses) if statistics.median(losses[token]) > math.log(config.vocab_size)]
    # A chat model need not predict the tokens of the user's turn. Only one that the assistant must write is proof.
    if any(row.weights[row.targets == token].any() for token in unlearned for row in rows):
        log.warning(
            f"the base model seems never to have learned {', '.join(names[token] for token in unlearned)}, and "
            "adapters alone may not teach it to end its turn. Train these tokens with --lora.also_train embeddings "
            "head, or avoid them with --data.chat_template plain"
        )
