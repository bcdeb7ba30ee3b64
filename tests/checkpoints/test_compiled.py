"""A real checkpoint on the compiled kernels: on the GPU if there is one, and else on the simulator, as sm_90."""

from contextlib import nullcontext

import pytest
import torch

import tritonformer as tf
from benchmarks.offline import run_on
from benchmarks.offline.work import watch

NAME, STEPS = "distilbert/distilgpt2", 3
STORY = (
    "The lighthouse stood at the end of a long spit of gravel, and every evening its keeper climbed the stairs to "
    "trim the lamp. He kept a log of the ships that passed: colliers going south, timber boats from the Baltic, and "
    "now and then a yacht that had lost its way in the fog. In winter the causeway flooded, and for weeks he saw "
    "nobody but the boy who rowed out with bread and newspapers. He read them in order, one a day, so that the world "
    "reached him a month late but at its proper pace. When the company wrote to say that an electric light would "
    "replace him in the spring, he read that letter on its appointed day as well, and so had already been out of "
    "work for some time before he knew it. The engineers who came to fit the new lamp found the brass polished, the "
    "windows clean and the log complete. They asked him what he would do now. He said that he had a sister in the "
    "town, who kept bees and needed somebody to do her accounts, and that he had always wondered what the light "
    "looked like from the other side of the bay. That night he walked round by the coast road, sat on the harbour "
    "wall, and counted the seconds between the flashes. They were a little slow, and he wrote to the company to say so."
)


@torch.no_grad()
def run(dtype, backend):
    """The prompt's last hidden states, those of the cached steps, each next token's log-probabilities, and launches."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, states = tf.load(NAME, device=device, dtype=dtype), []
    ids = torch.tensor([tf.load_tokenizer(NAME).encode(STORY).ids], device=device)
    prompt, lengths = ids[:, :-STEPS], ids.new_tensor([ids.shape[1] - STEPS])
    assert prompt.shape[1] > 256
    model.trunk.register_forward_hook(lambda module, inputs, output: states.append(output.last[0]))
    simulated = run_on("sm_90") if backend == "triton" and device == "cpu" else nullcontext()
    with tf.backend(backend), simulated, watch() as work:
        first, step = model.start_decoding(
            prompt, model.lay_out(prompt, None, None), lengths, prompt.shape[1], STEPS + 1
        )
        logits = torch.cat([first, *(step(token.view(1, 1)) for token in ids[0, -STEPS:])])
    results = states[0], torch.cat(states[1:]), logits.double().log_softmax(1)
    return [result.double().cpu().numpy() for result in results], work.launches


@pytest.mark.slow
@pytest.mark.hub
def test_distilgpt2_in_bfloat16_is_as_close_to_float32_as_the_naive_model_is(compiler):
    (exact, _), (naive, _) = (run(dtype, "reference") for dtype in (torch.float32, torch.bfloat16))
    ours, launches = compiler(run, torch.bfloat16, "triton")
    is_hopper = not torch.cuda.is_available() or torch.cuda.get_device_capability() == (9, 0)
    tiled = "attention_hopper_forward" if is_hopper else "attention_forward"
    of_steps = {"attention_decode": 18, "attention_cache_update": 18, "normed_projection": 36}
    assert launches == {tiled: 6, "feed_forward_up": 6, "norm_forward": 13 + STEPS} | of_steps
    errors = [
        [float(((each - right) ** 2).sum() ** 0.5) for each in pair]
        for right, *pair in zip(exact, ours, naive, strict=True)
    ]
    # Both are samples of bfloat16's rounding, which vary with the machine's own products.
    assert all(our_error <= 1.15 * naive_error for our_error, naive_error in errors), errors
