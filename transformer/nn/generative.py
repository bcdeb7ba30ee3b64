"""What the stacks that can generate share: their entry points, and one cached decoding step."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .cache import KVCache
from .context import Context
from .generation import Generation, Sampling
from .heads import VocabularyHead
from .layout import Layout
from .model import Model
from .trunk import Trunk

Step = Callable[[Tensor], Tensor]  # each row's latest tokens, [B, T] → the logits of its next


class Generative(Model):
    """A stack that can continue a sequence. `Generation` drives it through `start_decoding`."""

    def generate(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        max_new_tokens: int,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
        generator: torch.Generator | None = None,
        eos_token_id: Any = ...,
        cuda_graph: bool = True,
    ) -> Tensor:
        """The new tokens, [B, at most max_new_tokens]. Temperature 0 is greedy. Prompts may be padded on either side.

        A row ends with its first `eos_token_id`: one id, several, None for none, or by default the model's. It
        is then padded until every row has ended. On a GPU, steps replay a CUDA graph unless `cuda_graph` is False
        or the model has hooks. `repetition_penalty` is by default the model's.
        """
        sampling = Sampling(temperature, top_k, top_p, repetition_penalty)
        return Generation(
            self, input_ids, attention_mask, max_new_tokens, sampling, generator, eos_token_id, cuda_graph
        ).complete()

    def stream(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        max_new_tokens: int,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
        generator: torch.Generator | None = None,
        eos_token_id: Any = ...,
        cuda_graph: bool = True,
    ) -> Iterator[Tensor]:
        """The columns of what `generate` returns, each [B], as they are made."""
        sampling = Sampling(temperature, top_k, top_p, repetition_penalty)
        return Generation(
            self, input_ids, attention_mask, max_new_tokens, sampling, generator, eos_token_id, cuda_graph
        ).stream()

    def start_decoding(
        self, input_ids: Tensor, layout: Layout, lengths: Tensor, longest: int, n_new: int
    ) -> tuple[Tensor, Step]:
        """Read prompts of `lengths` real tokens. Returns the first new token's logits, and the step for the rest."""
        raise NotImplementedError

    def given_tokens(self, input_ids: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
        """Those that the new ones follow, and which of them are not padding."""
        return input_ids, real

    def slots_for(self, n_given: int, n_new: int) -> int:
        if not isinstance(self.head, VocabularyHead):
            raise ValueError("this model has no next_token head, so it cannot generate")
        limit = self.config.context
        if limit is not None and n_given + n_new > limit:
            raise ValueError(
                f"a prompt of {n_given} tokens and {n_new} new ones do not fit in the model's context of {limit}"
            )
        return n_given + max(n_new - 1, 0)

    def _logits(self, hidden: Tensor) -> Tensor:
        assert self.head is not None
        return self.head(hidden)["logits"]

    def step_of(self, trunk: Trunk, cache: KVCache, longest: int, memory_cache: KVCache | None = None) -> Step:
        """Nothing is read on the host. On the kernels, shapes and addresses are also the same at every step."""
        device, on_kernels, context = cache.lengths.device, self.attends_on_kernels(), Context()
        context.is_step, context.may_drop, context.cache, context.memory_cache = True, False, cache, memory_cache
        slots = torch.arange(cache.capacity, device=device)
        context.cos_sin = trunk.positions.cos_sin(slots)
        relative_bias = trunk.positions.relative_bias(1, cache.capacity, device)

        def step(tokens: Tensor) -> Tensor:
            nonlocal longest
            n_tokens = tokens.shape[1]
            longest += n_tokens
            # The kernels stop at each row's length, but the reference multiplies every slot that it is shown.
            context.n_slots = cache.capacity if on_kernels else longest
            if relative_bias is not None:  # the entries for later keys are hidden
                last = relative_bias[:, -context.n_slots :]
                context.relative_bias = last if n_tokens == 1 else F.pad(last, (0, n_tokens - 1))
            positions = cache.lengths[:, None] if n_tokens == 1 else cache.lengths[:, None] + slots[:n_tokens]
            hidden = trunk(self.add_token_types(self.embed_tokens(tokens)), positions, context).last
            cache.lengths += n_tokens
            return self._logits(hidden[:, -1])

        return step
