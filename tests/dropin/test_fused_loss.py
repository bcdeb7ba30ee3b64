"""`swap(model, fuse_loss=True)`."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

import tritonformer as tf
from benchmarks.offline.torch_work import TorchWork
from tests.dropin.families import assert_same_step, eager_model, labelled, step, twins
from tests.support import assert_close, randn, tensor
from tritonformer.dropin.huggingface import loss


@pytest.mark.parametrize("extra", ["num_items_in_batch", "shift_labels", "ignore_index", "logits_to_keep"])
def test_the_arguments_of_the_loss_are_honoured(work, extra):
    batch = labelled((6, 6))
    values = {"num_items_in_batch": tensor(31), "shift_labels": batch["labels"].flip(1), "logits_to_keep": 4}
    batch[extra] = values.get(extra, int(batch["labels"][0, 2]))
    if extra == "logits_to_keep":
        batch["labels"] = batch["labels"][:, -4:]
    assert_same_step(*twins("llama"), batch)
    assert work.launches["cross_entropy_rows"] == 1


def test_logits_are_none_only_when_training_with_labels():
    (ours, eager), batch = twins("llama"), labelled((6, 3))
    expected = eager(**batch)
    assert ours(**batch).logits is None and "logits" not in ours(**batch)
    assert ours(**batch, return_dict=False)[1] is None
    assert_close(
        ours(batch["input_ids"], batch["attention_mask"], None, None, None, batch["labels"]).loss, expected.loss
    )
    assert_close(ours(**batch | {"labels": None}).logits, expected.logits)
    assert_close(ours.eval()(**batch).logits, expected.logits)
    assert_close(ours.lm_head(x := randn(2, 32)), eager.lm_head(x))


def test_an_error_leaves_the_model_as_it_was():
    (ours, eager), batch = twins("llama"), labelled((6, 3))
    with pytest.raises(ValueError, match="batch_size"):
        ours(**batch | {"labels": batch["labels"][:, :3]})
    assert type(ours.lm_head) is torch.nn.Linear
    assert_same_step(ours, eager, batch)


LOSSES = {
    "smoothed": (
        True,
        lambda x, y: F.cross_entropy(x[..., :-1, :].contiguous().view(-1, 50), y[:, 1:].flatten(), label_smoothing=0.1),
    ),
    "weighted tokens": (
        True,
        lambda x, y: F.cross_entropy(2 * x.view(-1, 50), y.flatten(), reduction="none").square().mean(),
    ),
    "chosen tokens": (True, lambda x, y: F.cross_entropy(x[y >= 0], y[y >= 0])),
    "weighted classes": (
        False,
        lambda x, y: F.cross_entropy(x.view(-1, 50), y.flatten(), weight=torch.ones_like(x[0, 0]).cumsum(0)),
    ),
    "also reads the logits": (True, lambda x, y: F.cross_entropy(x.view(-1, 50), y.flatten()) + x.logsumexp(-1).mean()),
    "no cross-entropy": (False, lambda x, y: (1 - torch.tanh(torch.tanh(x * -2))).square().mean()),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_of_the_users_own(work, name):
    models, (is_fused, loss_of) = twins("llama"), LOSSES[name]
    for model in models:
        model.loss_function = lambda logits, labels, **_: loss_of(logits, labels)
    assert_same_step(*models, labelled((6, 3)))
    assert bool(work.launches["cross_entropy_rows"]) == is_fused


@pytest.mark.parametrize(
    "adapter", [{"target_modules": ["lm_head"]}, {"modules_to_save": ["lm_head"]}], ids=["lora", "copy"]
)
def test_an_adapted_head_is_called_in_chunks(adapter):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(1)
        return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **adapter))

    (ours, eager), batch = map(adapted, twins("gemma2", tie_word_embeddings=False)), labelled((9, 5))
    assert_same_step(ours, eager, batch)
    assert ours(**batch).logits is None


@pytest.mark.parametrize(("name", "path"), [("llama", "lm_head"), ("bert", "cls")])
def test_a_hook_still_gets_the_logits(name, path):
    models = twins(name)
    for model in models:
        model.get_submodule(path).register_forward_hook(
            lambda _, args, out: out.flip(-1) if torch.is_tensor(out) else None
        )
    assert_same_step(*models, labelled((6, 3)))


@pytest.mark.parametrize("n_counted", [0, 3])
def test_ignored_labels_cost_nothing(n_counted):
    (ours, eager), batch = twins("bert"), labelled((20,))
    batch["labels"][:, n_counted:] = -100
    with patch.object(loss, "linear_cross_entropy", wraps=loss.linear_cross_entropy) as op:
        torch.testing.assert_close(step(ours, batch), step(eager, batch), atol=1e-4, rtol=1e-4, equal_nan=True)
    assert len(op.call_args.args[0]) == n_counted


@pytest.mark.parametrize("adapted", [False, True])
def test_the_logits_are_never_held(adapted):
    model = tf.swap(eager_model("llama", vocab_size=4096, tie_word_embeddings=False), fuse_loss=True)
    if adapted:
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["lm_head"]))
    batch = labelled((32,) * 24)
    with TorchWork() as memory:
        step(model, batch)
    assert memory.peak_bytes < 0.75 * batch["labels"].numel() * 4096 * 4
