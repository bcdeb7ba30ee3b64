import threading

import pytest
import torch
import transformers
from torch.fx.experimental.proxy_tensor import make_fx

import tritonformer as tf
from benchmarks.counts import measure
from tests.support import DEVICE, arange, forbid_host_reads, padded_batch, tensor, tiny
from tritonformer.nn.config import CHOICES
from tritonformer.nn.generation import Generation, Sampling
from tritonformer.nn.prefix_cache import PrefixCache

both_stacks = pytest.mark.parametrize("stack", [tf.Decoder, tf.EncoderDecoder])


def uncached(model, prompt, n_new):
    """Greedy tokens for one prompt, running the reference over the whole sequence for each."""
    is_decoder = isinstance(model, tf.Decoder)
    sequence = prompt[None] if is_decoder else tensor([[model.config.decoder_start_token_id]])
    with tf.backend("reference"):
        for _ in range(n_new):
            logits = (model(sequence) if is_decoder else model(prompt[None], None, sequence)).logits
            sequence = torch.cat((sequence, logits[:, -1:].argmax(-1)), 1)
    return sequence[0, -n_new:]


def varied(stack, **fields):
    """With a tied head, a random model would only repeat its last token."""
    return tiny(stack, tie_embeddings=False, **fields)


@pytest.mark.parametrize(
    ("stack", "positions", "side"),
    [
        *((tf.Decoder, positions, "left") for positions in CHOICES["positions"]),
        (tf.Decoder, "rotary", "right"),
        (tf.EncoderDecoder, "t5", "left"),
        (tf.EncoderDecoder, "learned", "right"),
    ],
)
def test_each_row_equals_its_prompt_run_alone_without_a_cache(work, stack, positions, side):
    model = varied(stack, positions=positions, n_kv_heads=1, window=6)
    ids, mask = padded_batch((2, 5), side)
    tokens = model.generate(ids, mask, max_new_tokens=7)
    assert work.launches["attention_decode"] >= 7
    for row in range(2):
        assert torch.equal(tokens[row], uncached(model, ids[row, mask[row] > 0], 7))


def test_rows_end_separately_and_streaming_agrees():
    model, (ids, mask) = varied(tf.Decoder, pad_token_id=0), padded_batch((3, 4))
    with tf.backend("reference"):
        free = model.generate(ids, mask, max_new_tokens=20)
        ends = [int(free[0, 1]), int(free[1, 4])]
        lengths = [min(row.index(token) for token in ends if token in row) + 1 for row in free.tolist()]
        assert lengths[0] != lengths[1]
        expected = (free * (arange(20) < tensor(lengths)[:, None]))[:, : max(lengths)]
        assert torch.equal(model.generate(ids, mask, max_new_tokens=20, eos_token_id=ends), expected)
        assert torch.equal(
            torch.stack(list(model.stream(ids, mask, max_new_tokens=20, eos_token_id=ends)), 1), expected
        )


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (Sampling(1.0), [0.1, 0.4, 0.05, 0.3, 0.15]),
        (Sampling(0.5), [0.01, 0.16, 0.0025, 0.09, 0.0225]),
        (Sampling(1.0, top_k=2), [0, 0.4, 0, 0.3, 0]),
        (Sampling(1.0, top_p=0.8), [0, 0.4, 0, 0.3, 0.15]),
        (Sampling(1.0, top_k=3, top_p=0.8), [0, 0.4, 0, 0.3, 0]),
        (Sampling(1.0, top_k=99, top_p=1.0), [0.1, 0.4, 0.05, 0.3, 0.15]),
        (Sampling(1e-60), [0, 1.0, 0, 0, 0]),
    ],
)
def test_sampled_frequencies_match_the_filtered_distribution(sampling, weights):
    n, expected = 20000, tensor(weights) / sum(weights)
    tokens = sampling.pick(tensor([0.1, 0.4, 0.05, 0.3, 0.15]).log().expand(n, -1), torch.rand(n, 1).to(DEVICE))
    deviation = (expected * (1 - expected) / n).sqrt()
    assert ((tokens.bincount(minlength=5) / n - expected).abs() <= 5 * deviation).all()


def test_a_seed_repeats_and_a_training_model_generates_without_dropout():
    model, ids = varied(tf.Decoder, dropout=0.5).train(), padded_batch((3, 3))[0]
    with tf.backend("reference"):
        first, again, other = (
            model.generate(ids, max_new_tokens=12, temperature=1.0, generator=torch.Generator().manual_seed(seed))
            for seed in (1, 1, 2)
        )
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert all(module.training for module in model.modules())


class Adapted(torch.nn.Module):
    """As LoRA wraps a layer. Like any new module, it starts in training mode."""

    def __init__(self, layer):
        super().__init__()
        self.layer, self.dropout = layer, torch.nn.Dropout(0.5)

    def forward(self, x):
        return self.layer(x) + self.layer(self.dropout(x))


@both_stacks
def test_no_dropout_in_an_adapter_added_in_eval_mode_or_in_a_training_model(stack):
    model, ids = varied(stack, dropout=0.5, attention_dropout=0.5, ffn_dropout=0.5), padded_batch((3, 3))[0]
    for attention in [module for module in model.modules() if hasattr(module, "qkv")]:
        attention.qkv = Adapted(attention.qkv)
    first = model.generate(ids, max_new_tokens=4)
    assert torch.equal(first, model.train().generate(ids, max_new_tokens=4))
    tokens = model.eval().stream(ids, max_new_tokens=4)
    model.train()
    assert torch.equal(first, torch.stack(list(tokens), 1))


def test_another_thread_goes_on_training_meanwhile():
    model, ids, seen = varied(tf.Decoder, dropout=0.5).train(), padded_batch((3, 3))[0], []

    def train():
        first, second = (model(ids).logits for _ in range(2))
        seen.append(all(m.training for m in model.modules()) and first.requires_grad and not first.equal(second))

    def meanwhile(*_):
        if threading.current_thread() is threading.main_thread():
            (thread := threading.Thread(target=train)).start()
            thread.join()

    with tf.backend("reference"), model.trunk.blocks[0].register_forward_hook(meanwhile):
        model.generate(ids, max_new_tokens=3)
    assert seen == [True] * 3


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, lambda: torch.autocast(DEVICE, torch.bfloat16)], ids=["inference", "autocast"]
)
def test_a_stream_keeps_the_modes_in_which_it_was_made(mode):
    model, ids = varied(tf.Decoder), padded_batch((3, 3))[0]
    with mode():
        expected, made_inside = model.generate(ids, max_new_tokens=3), model.stream(ids, max_new_tokens=3)
    assert torch.equal(torch.stack(list(made_inside), 1), expected)
    expected, made_outside = model.generate(ids, max_new_tokens=3), model.stream(ids, max_new_tokens=3)
    with mode():
        assert torch.equal(torch.stack(list(made_outside), 1), expected)


@pytest.mark.parametrize("method", ["generate", "stream"])
@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "top_k": 5}, {"eos_token_id": 0}])
def test_nan_logits_are_an_error(method, options):
    model = varied(tf.Decoder)
    model.head.projection.weight.data[7, 0] = torch.nan
    with tf.backend("reference"), pytest.raises(ValueError, match="logits are NaN"):
        next(iter(getattr(model, method)(tensor([[1, 2]]), max_new_tokens=3, **options)))


@pytest.mark.parametrize(
    ("stack", "positions"), [(tf.Decoder, "alibi"), (tf.Decoder, "rotary"), (tf.EncoderDecoder, "t5")]
)
def test_on_the_reference_tokens_cost_the_same_whatever_the_limit(stack, positions):
    model, (ids, mask) = varied(stack, positions=positions, context=None), padded_batch((2, 5), "left")
    ids, mask = (torch.nn.functional.pad(each, (0, 9)) for each in (ids, mask))  # wider than the cache
    expected, costs = model.generate(ids, mask, max_new_tokens=4), []
    with tf.backend("reference"):
        assert torch.equal(model.generate(ids, mask, max_new_tokens=4), expected)
        for limit in (4, 8000):
            generation = Generation(model, ids, mask, limit, Sampling(), None, None)
            costs.append(measure(lambda generation=generation: [generation.step() for _ in range(3)]).flops)
            assert torch.equal(generation.tokens[:, :4], expected)
    assert costs[0] == costs[1]


@both_stacks
@pytest.mark.parametrize("sampling", [Sampling(), Sampling(1.0, 20, 0.9)], ids=["greedy", "sampled"])
def test_one_recorded_step_replays_to_the_same_tokens(work, stack, sampling):
    """What a CUDA graph needs: no host reads, and no Python value that changes from step to step."""
    model = varied(stack, positions="rotary" if stack is tf.Decoder else "t5")
    ids, mask = padded_batch((2, 5), "left")
    eager, traced = (Generation(model, ids, mask, 7, sampling, torch.Generator().manual_seed(0), [0]) for _ in range(2))
    with forbid_host_reads():
        for _ in range(6):
            eager.step()

    traced.step()
    recording = make_fx(lambda: traced.step())()
    work.launches.clear()
    with torch.no_grad():
        for _ in range(4):
            recording()
    assert work.launches["attention_cache_update"] == 4
    assert torch.equal(traced.tokens, eager.tokens) and len(eager.tokens.unique()) > 2


def test_the_context_can_be_filled_exactly():
    model = tiny(tf.Decoder, context=6)
    assert [model.generate(arange(4)[None], max_new_tokens=n).shape for n in (0, 2)] == [(1, 0), (1, 2)]


@pytest.mark.parametrize("method", ["generate", "stream"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_ids": tensor([[1, 50]])}, "token id 50 is out of range"),
        ({"input_ids": tensor([[-1]])}, "token id -1 is out of range"),
        ({"input_ids": arange(0)[None]}, "empty"),
        ({"attention_mask": tensor([[0, 0]])}, "a prompt is empty"),
        ({"max_new_tokens": 63}, "context of 64"),
        ({"max_new_tokens": -1}, "max_new_tokens"),
        ({"temperature": -1.0}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_k": 0}, "top_k"),
        ({"top_p": 0.0}, "top_p"),
        ({"top_p": 1.5}, "top_p"),
        ({"eos_token_id": 50}, "eos_token_id"),
    ],
)
def test_bad_arguments_are_named_at_the_call(method, change, message):
    with pytest.raises(ValueError, match=message):
        getattr(tiny(tf.Decoder), method)(**{"input_ids": tensor([[1, 2]]), "max_new_tokens": 2} | change)


@both_stacks
def test_a_repetition_penalty_counts_each_rows_own_tokens(stack):
    model, (ids, mask) = varied(stack, repetition_penalty=3.0), padded_batch((2, 5), "left")
    new = model.generate(ids, mask, max_new_tokens=6)
    assert not torch.equal(new, model.generate(ids, mask, max_new_tokens=6, repetition_penalty=1))
    penalise = transformers.RepetitionPenaltyLogitsProcessor(3.0)
    with tf.backend("reference"):
        for prompt, real, tokens in zip(ids, mask.bool(), new, strict=True):
            source = prompt[real][None]
            row = source if stack is tf.Decoder else source.new_zeros(1, 1)
            for token in tokens:
                logits = (model(row) if stack is tf.Decoder else model(source, None, row)).logits[:, -1]
                assert penalise(row, logits).argmax() == token
                row = torch.cat((row, token.view(1, 1)), 1)
    with pytest.raises(ValueError, match="repetition_penalty must be positive"):
        model.generate(ids, mask, max_new_tokens=1, repetition_penalty=0)


@pytest.mark.parametrize("backend", ["triton", "reference"])
@pytest.mark.parametrize(
    "fields", [{}, {"positions": "alibi"}, {"positions": "rotary", "qk_norm": True, "window": 4}], ids=str
)
def test_a_prefix_cache_reads_only_what_is_new(fields, backend):
    """The second prompt goes on, the third changes the answer that it follows, and the fourth starts again."""
    model = varied(tf.Decoder, **fields)
    cache, read, prompt = PrefixCache(model), [], []
    model.embedding.register_forward_hook(lambda _, args, out: read.append(args[0].numel()))
    with tf.backend(backend):
        for n_dropped, more, n_read in ((0, [3, 4, 5], 3), (0, [6] * 18, 19), (2, [49, 8], 2), (99, [9], 1)):
            prompt = prompt[: max(len(prompt) - n_dropped, 0)] + more
            read.clear()
            answer = list(cache.stream(prompt, 3, Sampling(), None, []))
            assert read == [n_read, 1, 1]
            with tf.backend("reference"):
                assert answer == model.generate(tensor([prompt]), max_new_tokens=3)[0].tolist()
            prompt += answer


@pytest.mark.parametrize("path", ["attention_norm", "attention", "attention.qkv", "attention.k_norm", "ffn", "ffn.up"])
def test_a_step_fuses_no_module_that_has_a_hook(path):
    model, calls = varied(tf.Decoder, positions="rotary", qk_norm=True), []
    expected = model.generate(tensor([[3, 4]]), max_new_tokens=3)
    model.trunk.blocks[0].get_submodule(path).register_forward_hook(lambda *_: calls.append(path))
    assert torch.equal(model.generate(tensor([[3, 4]]), max_new_tokens=3), expected) and len(calls) == 3
