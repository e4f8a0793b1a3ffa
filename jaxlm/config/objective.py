"""The `objective` section: which loss a run minimises, and the settings of DPO, GRPO and distillation."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from jaxlm.config.fields import Count, NonNegative, Positive, Section
from jaxlm.config.user_code import is_import_path
from jaxlm.errors import did_you_mean

REWARDS = ("exact_answer", "format")

# Each built-in objective's losses, the default first, and the other settings that it takes, with their defaults.
_LOSSES = {
    "dpo": ("sigmoid", "ipo", "simpo"),
    "grpo": ("dapo", "grpo", "dr_grpo"),
    "distill": ("forward_kl", "reverse_kl"),
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "lm": {},
    "dpo": {"beta": 0.1, "margin": None, "ce_weight": 0.0, "reference": None},
    "grpo": {"beta": 0.0, "reference": None, "temperature": 1.0, "samples": 8}
    | dict.fromkeys(["max_tokens", "rewards", "reward_weights"]),
    "distill": {"teacher": None, "temperature": 1.0, "ce_weight": 0.0},
}
_SIMPO_MARGIN = 0.5


@dataclass(frozen=True, kw_only=True)
class ObjectiveConfig(Section):
    """The loss function: next-token prediction, DPO, GRPO, distillation, or your own."""

    name: str = "lm"
    """`lm` is next-token cross-entropy, for pretraining and SFT. `dpo` is preference tuning, `grpo` is reinforcement
    learning from reward functions, and `distill` is knowledge distillation. For a custom loss, give the import path of
    a subclass of `jaxlm.extend.Objective`."""
    loss: Literal["sigmoid", "ipo", "simpo", "dapo", "grpo", "dr_grpo", "forward_kl", "reverse_kl"] | None = None
    """The variant of the loss. For `dpo`: `sigmoid` (the default), `ipo` or `simpo`. For `grpo`: `dapo` (the default),
    `grpo` or `dr_grpo`. For `distill`: `forward_kl` (the default) or `reverse_kl`."""
    beta: NonNegative | None = None
    """For `dpo`: the scale of the implicit rewards, by default 0.1. For `grpo`: the weight of the KL penalty, by
    default 0."""
    margin: NonNegative | None = None
    """For `simpo`: the target reward margin, which the paper calls gamma. By default, 0.5."""
    ce_weight: NonNegative | None = None
    """Weight of a cross-entropy term that is added to the loss. For `dpo` it is the SFT loss on the chosen answers, and
    for `distill` the loss on the data's own tokens. By default, 0."""
    reference: str | None = None
    """The frozen reference model of `dpo`, and of `grpo`'s KL penalty: a run, a checkpoint, a Hugging Face folder or a
    Hub id. By default, the model that the run starts from."""
    teacher: str | None = None
    """For `distill`: the teacher, as a run, a checkpoint, a Hugging Face folder or a Hub id."""
    temperature: Positive | None = None
    """For `grpo`: the sampling temperature. For `distill`: the softmax temperature of both models. By default, 1."""
    rewards: tuple[str, ...] = ()
    """For `grpo`: the reward functions. Each is `exact_answer`, `format`, or the import path of a function."""
    reward_weights: tuple[float, ...] = ()
    """For `grpo`: each reward function's weight in their sum. By default, 1."""
    samples: Count | None = None
    """For `grpo`: the completions that are sampled for each prompt (the group size). `train.batch_size` counts
    completions, so it must be a multiple of this. By default, 8."""
    max_tokens: Count | None = None
    """For `grpo`: the most tokens in a completion. The rest of `data.seq_len` is for the prompt. By default, half."""

    @property
    def is_imported(self) -> bool:
        return self.name not in _DEFAULTS

    @property
    def has_reference(self) -> bool:
        """Whether the loss needs a second, frozen model: a reference or a teacher."""
        return {"dpo": self.loss != "simpo", "grpo": bool(self.beta), "distill": True}.get(self.name, False)

    @property
    def reference_setting(self) -> str:
        """The setting that names that model."""
        return "objective.teacher" if self.name == "distill" else "objective.reference"

    def resolved(self, seq_len: int) -> Self:
        """A copy with the defaults of its objective filled in."""
        defaults: dict[str, Any] = dict(_DEFAULTS.get(self.name, {}), loss=_LOSSES.get(self.name, [None])[0])
        defaults |= {"margin": _SIMPO_MARGIN} if self.loss == "simpo" else {}
        defaults |= {"max_tokens": max(seq_len // 2, 1)} if self.name == "grpo" else {}
        return replace(self, **{name: value for name, value in defaults.items() if getattr(self, name) is None})

    def problems(self) -> Iterator[str]:
        if self.is_imported and not is_import_path(self.name):
            choices = f"{', '.join(_DEFAULTS)} or an import path such as my_loss.FocalLoss"
            yield f"objective.name must be {choices}, not {self.name!r}{did_you_mean(self.name.lower(), _DEFAULTS)}"
            return
        for field, value in vars(self).items():
            users = [name for name, fields in _DEFAULTS.items() if field in fields]
            if users and value not in (None, ()) and self.name not in users:
                yield f"objective.{field} is for objective.name {' or '.join(users)}, not for {self.name}"
        if self.loss and self.loss not in _LOSSES.get(self.name, ()):
            owner = next(name for name, losses in _LOSSES.items() if self.loss in losses)
            yield f"objective.loss {self.loss} is for objective.name {owner}, not for {self.name}"
        if self.name == "dpo":
            yield from self._dpo_problems()
        if self.name == "grpo":
            yield from self._grpo_problems()
        if self.name == "distill" and not self.teacher:
            yield "objective.name distill needs a model in objective.teacher"

    def _dpo_problems(self) -> Iterator[str]:
        if self.beta == 0:
            yield "objective.beta must be above 0 for dpo, or nothing would be learned"
        if self.margin is not None and self.loss != "simpo":
            yield "objective.margin is for objective.loss simpo; give --objective.margin none"
        if self.reference and self.loss == "simpo":
            yield "objective.loss simpo uses no reference model; give --objective.reference none"

    def _grpo_problems(self) -> Iterator[str]:
        choices = f"{', '.join(REWARDS)} or an import path such as my_rewards.is_short"
        if not self.rewards:
            yield f"objective.name grpo needs objective.rewards: {choices}"
        for reward in self.rewards:
            if reward not in REWARDS and not is_import_path(reward):
                yield f"objective.rewards takes {choices}, not {reward!r}{did_you_mean(reward, REWARDS)}"
            if self.rewards.count(reward) > 1:
                yield f"objective.rewards names {reward} twice; give it more weight with objective.reward_weights"
        if self.reward_weights and len(self.reward_weights) != len(self.rewards):
            counts = f"{len(self.reward_weights)} values for the {len(self.rewards)} functions"
            yield f"objective.reward_weights has {counts} in objective.rewards"
        if self.samples == 1:
            yield "objective.samples must be at least 2, since a completion is compared with the others of its prompt"
        if self.reference and not self.beta:
            yield "grpo uses objective.reference only for its KL penalty; set objective.beta above 0"
