"""A multi-turn conversation with a model, for `jaxlm chat`."""

import itertools
import logging
from collections.abc import Iterator

import numpy as np

from jaxlm.config.fields import typed
from jaxlm.config.model import or_extend
from jaxlm.data.chat.examples import shared_length
from jaxlm.data.chat.templates import Message
from jaxlm.data.records import NOT_UTF8, text_problem
from jaxlm.errors import InputError
from jaxlm.inference.generation import Continuation, Sampling
from jaxlm.inference.language_model import LanguageModel
from jaxlm.inference.prefix_cache import PrefixCache

log = logging.getLogger(__name__)


class Chat:
    """Its answers are what `LanguageModel.generate` gives for the list of its prompts, but only new tokens are run."""

    def __init__(self, model: LanguageModel, sampling: Sampling, system: str | None = None) -> None:
        if not model.tokenizer.chat_template:
            raise InputError(
                "this model has no chat template. Continue text with `jaxlm generate`, use its instruction-tuned "
                "version, or train it on conversations with --data.chat_template"
            )
        self._model, self._sampling, self._context = model, typed(sampling), model.config.context_length
        self._system: list[Message] = [{"role": "system", "content": system}] if system else []
        self._turns: list[Message] = []
        self._numbers = itertools.count()  # each answer draws its own random numbers
        self.warning: str | None = None  # why the last answer was cut short, if it was
        self._fitted({"role": "user", "content": ""})  # refuses a bad system prompt before any weight is read
        self._generator, weights = model.decoder()
        self._cache = PrefixCache(self._generator, weights)

    @property
    def messages(self) -> list[Message]:
        return [*self._system, *self._turns]

    def answer(self, text: str) -> Iterator[str]:
        """Streams the answer to a user's message. If it is interrupted, the conversation keeps what was yielded."""
        if text_problem(text) == NOT_UTF8:
            raise InputError(f"the message {text[:40]!r} is not UTF-8 text")
        question, answer = {"role": "user", "content": text}, ""
        turns, prompt = self._fitted(question)
        if len(turns) < len(self._turns):
            dropped = len(self._turns) - len(turns)
            log.warning(f"the context of {self._context:,} tokens is full; forgetting the {dropped} oldest messages")
        # Templates rewrite what follows the question, as Qwen3's drops the reasoning from earlier answers.
        asked = self._model.encode([*self._system, *turns, question], add_generation_prompt=False)
        for piece in self._generate(prompt, settled=shared_length(asked.tolist(), prompt.tolist())):
            answer += piece
            self._turns = [*turns, question, {"role": "assistant", "content": answer}]
            yield piece

    def _generate(self, prompt: np.ndarray, settled: int) -> Iterator[str]:
        tokenizer, sampling, self.warning = self._model.tokenizer, self._sampling, None
        sample = self._generator.sampler(sampling, tokenizer.vocab_size, next(self._numbers))
        budget = min(sampling.max_tokens, self._context - len(prompt))
        text, logits = Continuation(tokenizer, prompt, sampling.stop), self._cache.prefill(prompt.tolist(), settled)
        for step in range(budget):
            token = int(np.asarray(sample(logits, step))[0, 0])
            piece, is_last = text.add(token, is_last=step + 1 == budget)
            if piece or is_last:
                yield piece
            if is_last:
                break
            logits = self._cache.extend([token])
        if not text.has_stopped:
            cause = "raise --max_tokens for more" if budget == sampling.max_tokens else "the context is full"
            self.warning = f"the answer was cut off after {budget:,} tokens; {cause}"

    def _fitted(self, question: Message) -> tuple[list[Message], np.ndarray]:
        """The earlier turns that leave room for an answer to `question`, and the prompt that has them."""
        turns, limit = self._turns, self._context - min(self._sampling.max_tokens, self._context // 4)
        while len(prompt := self._model.encode([*self._system, *turns, question])) > limit and turns:
            # Forgetting a turn means running all the others again, so it makes room for several more.
            turns, limit = turns[2:], self._context // 2
        if len(prompt) >= self._context:
            subject = "the message" if question["content"] else "the system prompt"
            raise InputError(
                f"{subject} makes a prompt of {len(prompt):,} tokens, which leaves no room in the model's context of "
                f"{self._context:,}; shorten it{or_extend(self._model.config)}"
            )
        return turns, prompt
