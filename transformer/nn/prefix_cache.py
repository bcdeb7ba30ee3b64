"""Generating for one growing sequence, such as a conversation, at the cost of its new tokens alone."""

from collections.abc import Iterator
from itertools import takewhile

import torch
from torch import Tensor

from .cache import KVCache
from .generation import Generation, Sampling
from .generative import Step
from .layout import Layout
from .stacks import Decoder


class PrefixCache:
    """Keeps the keys and values of the last prompt and answer. The next prompt reuses as many as it starts with."""

    def __init__(self, model: Decoder) -> None:
        self.model = model
        self.cache: KVCache | None = None
        self.tokens: list[int] = []  # those that are surely in the cache, wherever an interruption falls

    def _start(
        self, input_ids: Tensor, layout: Layout, lengths: Tensor, longest: int, n_new: int
    ) -> tuple[Tensor, Step]:
        model, n_slots, n_held = self.model, self.model.slots_for(longest, n_new), len(self.tokens)
        if self.cache is None or n_held == 0:
            self.cache = KVCache(lengths, n_slots)
            return model.read_prompt(input_ids, layout, self.cache), model.step_of(model.trunk, self.cache, longest)
        if n_slots > self.cache.capacity:
            doubled = max(n_slots, 2 * self.cache.capacity)
            self.cache.grow(min(doubled, model.config.context or doubled))
        self.cache.lengths.fill_(n_held)
        step = model.step_of(model.trunk, self.cache, n_held)
        return step(input_ids[:, n_held:]), step

    def stream(
        self, prompt: list[int], n_new: int, sampling: Sampling, generator: torch.Generator | None, ends: list[int]
    ) -> Iterator[int]:
        pairs = zip(self.tokens, prompt[:-1], strict=False)  # the last token's logits are needed
        self.tokens = [held for held, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
        ids = torch.tensor([prompt], dtype=torch.long, device=self.model.device)
        generation = Generation(self.model, ids, None, n_new, sampling, generator, ends, start=self._start)
        self.tokens = list(prompt)
        previous: list[int] = []
        for token in map(int, generation.stream()):
            self.tokens += previous  # a token enters the cache in the step that makes the next
            previous = [token]
            yield token
