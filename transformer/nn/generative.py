"""What the stacks that can generate share: their entry points, and one cached decoding step."""

from collections.abc import Callable, Iterator
from itertools import count, repeat
from typing import Any

import torch
from torch import Tensor

from .block import Context
from .cache import KVCache
from .generation import Generation, Sampling
from .heads import VocabularyHead
from .layout import Layout
from .model import Model
from .trunk import Trunk

Step = Callable[[Tensor], Tensor]  # each row's latest token → the logits of its next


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
        generator: torch.Generator | None = None,
        eos_token_id: Any = ...,
        cuda_graph: bool = True,
    ) -> Tensor:
        """The new tokens, [B, at most max_new_tokens]. Temperature 0 is greedy. Prompts may be padded on either side.

        A row ends with its first `eos_token_id`: one id, several, None for none, or by default the model's. It
        is then padded until every row has ended. On a GPU, steps replay a CUDA graph unless `cuda_graph` is False
        or the model has hooks.
        """
        sampling = Sampling(temperature, top_k, top_p)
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
        generator: torch.Generator | None = None,
        eos_token_id: Any = ...,
        cuda_graph: bool = True,
    ) -> Iterator[Tensor]:
        """The columns of what `generate` returns, each [B], as they are made."""
        sampling = Sampling(temperature, top_k, top_p)
        return Generation(
            self, input_ids, attention_mask, max_new_tokens, sampling, generator, eos_token_id, cuda_graph
        ).stream()

    def start_decoding(
        self, input_ids: Tensor, layout: Layout, lengths: Tensor, longest: int, n_new: int
    ) -> tuple[Tensor, Step]:
        """Read prompts of `lengths` real tokens. Returns the first new token's logits, and the step for the rest."""
        raise NotImplementedError

    def _cache_for(self, lengths: Tensor, n_given: int, n_new: int) -> KVCache:
        if not isinstance(self.head, VocabularyHead):
            raise ValueError("this model has no next_token head, so it cannot generate")
        limit = self.config.context
        if limit is not None and n_given + n_new > limit:
            raise ValueError(
                f"a prompt of {n_given} tokens and {n_new} new ones do not fit in the model's context of {limit}"
            )
        return KVCache(lengths, n_given + max(n_new - 1, 0))

    def _logits(self, hidden: Tensor) -> Tensor:
        assert self.head is not None
        return self.head(hidden)["logits"]

    def _step_of(self, trunk: Trunk, cache: KVCache, longest: int, memory_cache: KVCache | None = None) -> Step:
        """Nothing is read on the host. On the kernels, shapes and addresses are also the same at every step."""
        device = cache.lengths.device
        context = Context()
        context.is_step, context.may_drop, context.cache, context.memory_cache = True, False, cache, memory_cache
        context.rows = torch.arange(len(cache.lengths), device=device)[:, None]
        relative_bias = trunk.positions.relative_bias(1, cache.capacity, device)
        cos_sin = trunk.positions.cos_sin(torch.arange(cache.capacity, device=device))
        # The kernels stop at each row's length, but the reference multiplies every slot that it is shown.
        shown = repeat(cache.capacity) if self.attends_on_kernels() else count(longest + 1)

        def step(tokens: Tensor) -> Tensor:
            context.slots, context.n_slots = cache.lengths[:, None].clone(), next(shown)
            cache.lengths += 1
            context.relative_bias = None if relative_bias is None else relative_bias[:, -context.n_slots :]
            context.cos_sin = None if cos_sin is None else cos_sin[context.slots]
            x = self.add_token_types(self.embed_tokens(tokens[:, None]))
            return self._logits(trunk(x, context.slots, context).last[:, 0])

        return step
