"""A little text from the model as it trains."""

from jaxlm.data.tokenizer import Tokenizer
from jaxlm.errors import InputError
from jaxlm.inference.generation import Generator, Sampling, by_layer
from jaxlm.model.weights import Params
from jaxlm.training.state import Program

_TOKENS, _TEMPERATURE = 64, 0.7  # a young model that always takes the likeliest token only repeats itself


class Sampler:
    def __init__(self, program: Program, tokenizer: Tokenizer, prompt: str) -> None:
        self._prompt, self._ids, self._dtype = prompt, tokenizer.encode([prompt]), program.execution.dtype
        room = program.config.model.context_length - len(self._ids[0])
        if room < 1:
            raise InputError(f"eval.prompt has {len(self._ids[0]):,} tokens and fills the model's context; shorten it")
        self._model = program.model
        self._generator = Generator(program.model, tokenizer, self._dtype, program.mesh)
        self._sampling = Sampling(max_tokens=min(_TOKENS, room), temperature=_TEMPERATURE, seed=program.config.seed)

    def __call__(self, params: Params) -> str:
        """The prompt and its continuation. The weights are copied, into the room that gradients take in a step."""
        pieces = self._generator(
            by_layer(self._model, dict(params), self._dtype), self._ids, self._sampling, batch_size=1
        )
        return self._prompt + "".join(piece.text for piece in pieces)
