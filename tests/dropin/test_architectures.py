"""Every architecture of transformers equals eager on our back end, or is refused by name."""

import warnings

import pytest
import transformers

import tritonformer as tf
from tests.dropin import tiny_models
from tests.dropin.sweep import examine
from tests.support import DEVICE
from tritonformer.dropin.huggingface import declarations

tf.huggingface.register()

# Text, vision, audio and multimodal; and those whose masks, flags or look-up of attention are unusual.
ON_THE_KERNELS = (
    *("llama", "gemma3_text", "modernbert", "bart", "dinov2", "whisper", "clip", "llava"),
    *("pegasus_x", "bigbird_pegasus", "deepseek_v4", "splinter", "paligemma", "umt5"),
)


@pytest.mark.parametrize("kind", ON_THE_KERNELS)
def test_on_the_kernels(work, kind):
    finding = examine(kind, DEVICE)
    assert finding.outcome == "on ours" and work.launches, finding


@pytest.mark.parametrize("kind", ["gpt_neo", "sam_vision_model", "bloom", "mamba"])
def test_a_model_that_never_calls_us_runs_as_eager_and_says_so(kind):
    assert examine(kind).outcome == "own attention"


def test_it_says_so_once_and_only_for_our_name():
    declarations._say_once.cache_clear()
    config = {"n_layer": 1, "vocab_size": 8}
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        transformers.BloomForCausalLM(transformers.BloomConfig(**config))
        assert not said
        for _ in range(2):
            transformers.BloomForCausalLM(transformers.BloomConfig(**config, attn_implementation="tritonformer"))
    assert len(said) == 1 and "Bloom will not run" in str(said[0].message)


def test_what_we_cannot_honour_is_refused_by_name():
    finding = examine("glm_moe_dsa")
    assert finding.outcome == "refused" and "`indices`" in finding.detail


@pytest.mark.slow
@pytest.mark.parametrize("share", range(8))
def test_every_architecture_that_can_be_built(share):
    """On the reference, since it is the masks and flags that are in question."""
    kinds = list(tiny_models.architectures())[share::8]
    with tf.backend("reference"):
        findings = {kind: examine(kind) for kind in kinds}
    assert not {kind: found for kind, found in findings.items() if found.outcome in ("differs", "crashed", "silent")}
    assert sum(found.outcome == "on ours" for found in findings.values()) >= 0.4 * len(kinds)
