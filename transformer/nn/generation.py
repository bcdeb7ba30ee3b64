"""Token-by-token generation. All of its state lives on the device, so that a step replays as one CUDA graph."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .fusing import is_hooked
from .modes import Modes
from .replay import CAPTURING, replaying

if TYPE_CHECKING:
    from .generative import Generative

STEPS_BETWEEN_STOP_CHECKS = 8
MIN_STEPS_TO_CAPTURE = 4  # capturing costs an eager step and more, which a few replays would not repay


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None  # by default the model's

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature must be finite and at least 0, not {self.temperature}")
        if self.top_k is not None and not (isinstance(self.top_k, int) and self.top_k >= 1):
            raise ValueError(f"top_k must be an integer of at least 1, not {self.top_k}")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {self.top_p}")
        if self.repetition_penalty is not None and not 0 < self.repetition_penalty < math.inf:
            raise ValueError(f"repetition_penalty must be positive and finite, not {self.repetition_penalty}")

    def pick(self, logits: Tensor, draws: Tensor) -> Tensor:
        """A token for each row of `logits`: where its uniform draw, [B, 1], falls in the filtered distribution."""
        logits, tokens = logits.float(), None
        if self.top_k is not None:
            logits, tokens = logits.topk(min(self.top_k, logits.shape[1]))
        elif self.top_p is not None:
            logits, tokens = logits.sort(descending=True)
        shares = ((logits - logits.amax(1, keepdim=True)) / max(self.temperature, 1e-30)).softmax(1)
        reached = shares.cumsum(1)
        last = reached.new_full((len(reached), 1), reached.shape[1] - 1, dtype=torch.long)
        if self.top_p is not None:
            last = last.minimum((reached < self.top_p).sum(1, keepdim=True))
        choice = last.minimum((reached <= draws * reached.gather(1, last)).sum(1, keepdim=True))
        return (choice if tokens is None else tokens.gather(1, choice))[:, 0]


def _end_tokens(eos_token_id: Any, model: "Generative") -> list[int]:
    if eos_token_id is ...:
        return list(model.config.eos_token_ids)
    ids = [] if eos_token_id is None else torch.as_tensor(eos_token_id).flatten().tolist()
    if not all(isinstance(token, int) and 0 <= token < (model.config.vocab_size or 0) for token in ids):
        raise ValueError(f"eos_token_id must be None or ids in the model's vocabulary, not {eos_token_id}")
    return ids


def _can_replay(model: "Generative") -> bool:
    """On the reference, a step's shapes grow with its tokens."""
    return model.device.type == "cuda" and model.attends_on_kernels()


class Generation:
    """One call of `generate` or `stream`. Making it checks the arguments, reads the prompts and picks a first token."""

    def __init__(
        self,
        model: "Generative",
        input_ids: Tensor,
        attention_mask: Tensor | None,
        n_new: int,
        sampling: Sampling,
        generator: torch.Generator | None,
        eos_token_id: Any,
        cuda_graph: bool = True,
        start: Callable[..., Any] | None = None,
    ) -> None:
        """`start` stands in for the model's `start_decoding`."""
        if not (isinstance(n_new, int) and n_new >= 0):
            raise ValueError(f"max_new_tokens must be an integer of at least 0, not {n_new}")
        layout = model.lay_out(input_ids, None, attention_mask)
        real = torch.ones_like(input_ids, dtype=torch.bool) if layout.mask is None else layout.mask
        lengths = real.sum(1)
        longest = _check_prompts(input_ids, real, lengths, model.config.vocab_size or 0)
        end_tokens = _end_tokens(eos_token_id, model)

        self.sampling, self.n_new, self.can_end = sampling, n_new, bool(end_tokens)
        self.modes = Modes(model, lengths.device)
        # A replay would skip hooks, and a capture cannot hold one that reads from the device.
        self.cuda_graph = cuda_graph and _can_replay(model) and not any(map(is_hooked, model.modules()))
        self.next_logits: Callable[[Tensor], Tensor]
        with self.modes.entered():
            logits, self.next_logits = (start or model.start_decoding)(input_ids, layout, lengths, longest, n_new)
        pad_token = model.config.pad_token_id
        self.pad_token = (
            pad_token if pad_token is not None and 0 <= pad_token < logits.shape[1] else [*end_tokens, 0][0]
        )
        self.end_tokens = lengths.new_tensor(end_tokens)
        self.latest = torch.zeros_like(lengths)
        self.ended = torch.zeros_like(lengths, dtype=torch.bool)
        self.tokens = lengths.new_zeros(len(lengths), n_new)
        self.column = lengths.new_zeros(1)
        self.zeros = logits.new_zeros(len(lengths))  # until a row's best logit is not finite, and NaN from then on
        self.penalty = sampling.repetition_penalty or model.config.repetition_penalty
        self.seen: Tensor | None = None
        if self.penalty != 1:
            given, are_real = model.given_tokens(input_ids, real)
            seen = real.new_zeros(len(lengths), logits.shape[1] + 1)  # the last column takes the padding
            self.seen = seen.scatter_(1, given.long().masked_fill(~are_real, logits.shape[1]), True)[:, :-1]
        # Drawn ahead, so that a step holds no random state, and the generator may be on any device.
        self.draws: Tensor | None = None
        if sampling.temperature > 0:
            device = lengths.device if generator is None else generator.device
            with CAPTURING:
                draws = torch.rand(n_new, len(lengths), generator=generator, device=device, dtype=torch.float32)
            self.draws = draws.to(lengths.device)
        if n_new > 0:
            self._append(logits)

    def _append(self, logits: Tensor) -> None:
        if self.seen is not None:
            logits = logits.float()
            logits = torch.where(
                self.seen, torch.where(logits < 0, logits * self.penalty, logits / self.penalty), logits
            )
        best, chosen = logits.max(1)
        self.zeros *= best
        if self.draws is not None:
            chosen = self.sampling.pick(logits, self.draws[self.column].T)
        if self.can_end:
            chosen = chosen.masked_fill(self.ended, self.pad_token)
            self.ended |= (chosen[:, None] == self.end_tokens).any(1)
        if self.seen is not None:
            self.seen.scatter_(1, chosen[:, None], True)
        self.latest.copy_(chosen)
        self.tokens.index_copy_(1, self.column, chosen[:, None])
        self.column += 1

    def step(self) -> None:
        """Append one token to every row. This is all that a CUDA graph holds."""
        with self.modes.entered():
            self._append(self.next_logits(self.latest[:, None]))

    def _columns(self, steps_between_stop_checks: int) -> Iterator[int]:
        """Each column of `tokens` once it is made."""
        step: Callable[[], object] = self.step
        with ExitStack() as stack:
            for column in range(self.n_new):
                if column == 1 and self.cuda_graph and self.n_new - 2 >= MIN_STEPS_TO_CAPTURE:
                    step = stack.enter_context(replaying(self.step, self.tokens.device))
                elif column > 0:
                    step()
                is_due = (column + 1) % steps_between_stop_checks == 0 or column == self.n_new - 1
                has_ended = is_due and self._has_ended()
                yield column
                if has_ended:
                    return

    def _has_ended(self) -> bool:
        """One read from the device."""
        is_broken, has_ended = torch.stack((self.zeros.isnan().any(), self.ended.all())).tolist()
        if is_broken:
            raise ValueError(
                f"the model's logits are NaN or infinite: a weight is, or its activations overflow {self.zeros.dtype}"
            )
        return has_ended

    def stream(self) -> Iterator[Tensor]:
        return (self.tokens[:, column].clone() for column in self._columns(1))

    def complete(self) -> Tensor:
        tokens = self.tokens[:, : len(list(self._columns(STEPS_BETWEEN_STOP_CHECKS)))]
        if self.can_end:
            all_ended = ((tokens[:, :, None] == self.end_tokens).any(2).cumsum(1) > 0).all(0)
            tokens = tokens[:, : int((~all_ended).sum()) + 1]
        return tokens.contiguous()


def _check_prompts(input_ids: Tensor, real: Tensor, lengths: Tensor, vocab_size: int) -> int:
    """Returns the longest prompt's length. One read from the device serves every check."""
    if len(input_ids) == 0:
        raise ValueError("the batch of prompts is empty")
    shortest, longest, lowest, highest = torch.stack(
        (*lengths.aminmax(), *(input_ids.long() * real).aminmax())
    ).tolist()
    if shortest == 0:
        raise ValueError("a prompt is empty: every row of attention_mask needs at least one real token")
    if lowest < 0 or highest >= vocab_size:
        bad = lowest if lowest < 0 else highest
        raise ValueError(f"token id {bad} is out of range: the model's vocabulary has 0 to {vocab_size - 1}")
    return longest
