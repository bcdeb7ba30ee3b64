import copy
import json
import math
import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import tritonformer as tf
from tests.support import DEVICE, assert_close, padded_batch, tiny


def fresh(stack, **fields):
    torch.manual_seed(0)
    return stack(tf.Config(**{"vocab_size": 16, "width": 32, "n_layers": 1, "n_heads": 1, "ffn_width": 64} | fields))


def train(model, batches, learning_rate=1e-2):
    optimizer, losses = torch.optim.AdamW(model.parameters(), learning_rate), []
    for batch in batches:
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def counting(steps, rows=slice(None), device=DEVICE):
    starts = torch.randint(16, (steps, 2, 1), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": ids[rows], "labels": ids[rows]} for ids in ((starts + torch.arange(8)) % 16).to(device)]


def test_the_loss_curve_follows_the_references(work):
    ours = train(fresh(tf.Decoder, positions="rotary").to(DEVICE), counting(16))
    with tf.backend("reference"):
        naive = train(fresh(tf.Decoder, positions="rotary").to(DEVICE), counting(16))
    assert ours == pytest.approx(naive, rel=1e-3)
    assert ours[0] < 1.5 * math.log(16) and ours[-1] < ours[0] / 2
    assert work.launches["attention_dkdv"] == work.launches["cross_entropy_rows"] == 16


@pytest.mark.slow
def test_an_encoder_decoder_learns_to_reverse(work):
    model = fresh(tf.EncoderDecoder, vocab_size=5, context=8).to(DEVICE)
    sources = torch.randint(1, 5, (90, 8, 3)).to(DEVICE)
    train(model, [{"input_ids": source, "labels": source.flip(1)} for source in sources], 5e-3)
    unseen = torch.randint(1, 5, (16, 3)).to(DEVICE)
    assert (model.generate(unseen, max_new_tokens=3) == unseen.flip(1)).float().mean() >= 0.9
    assert work.launches["attention_dkdv"] == 3 * 90


def gradients(model, ids, mask):
    torch.manual_seed(1)
    return torch.autograd.grad(model(ids, mask, labels=ids).loss, list(model.parameters()))


def test_activation_checkpointing_with_every_dropout(work):
    dropouts = dict.fromkeys(("dropout", "attention_dropout", "ffn_dropout", "embedding_dropout"), 0.2)
    model, batch = tiny(tf.EncoderDecoder, positions="t5", **dropouts).train(), padded_batch((6, 3))
    kept = gradients(model, *batch)
    work.launches.clear()
    model.gradient_checkpointing_enable()
    torch.testing.assert_close(gradients(model, *batch), kept)
    assert work.launches["attention_forward"] == 6


@pytest.mark.parametrize("pre_norm", [True, False])
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_autocast_keeps_the_residual_stream_in_float32(half, pre_norm):
    model, (ids, mask) = tiny(tf.Decoder, positions="rotary", pre_norm=pre_norm), padded_batch((6, 3))
    exact = gradients(model, ids, mask)
    with torch.autocast(DEVICE, half):
        output = model(ids, mask, labels=ids, output_hidden_states=True)
    assert {state.dtype for state in output.hidden_states} == {torch.float32}
    mixed, exact = (
        torch.cat([each.flatten() for each in found])
        for found in (torch.autograd.grad(output.loss, list(model.parameters())), exact)
    )
    assert (mixed - exact).norm() < 4 * torch.finfo(half).eps * exact.norm()


def train_one_rank(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=2)
    from benchmarks.offline.work import watch

    model = fresh(tf.Decoder, positions="t5")
    sharded, mesh = copy.deepcopy(model), dist.device_mesh.init_device_mesh("cpu", (2,))
    for module in (*sharded.trunk.blocks, sharded):
        fully_shard(module, mesh=mesh)
    results = {}
    for name, wrapped in (("ddp", DistributedDataParallel(model)), ("fsdp2", sharded)):
        with tf.backend("triton"), watch() as work:
            results[name] = train(wrapped, counting(4, slice(rank, rank + 1), "cpu"))
        assert work.launches["feed_forward_backward"] == work.launches["cross_entropy_rows"] == 4
    (folder / f"{rank}.json").write_text(json.dumps(results))
    dist.barrier()
    os._exit(0)  # on torch 2.11 a gloo rank sometimes aborts as the interpreter shuts down


@pytest.mark.interpreter
def test_two_processes_give_the_losses_of_one(tmp_path):
    torch.multiprocessing.spawn(train_one_rank, (tmp_path,), nprocs=2)
    expected = torch.tensor(train(fresh(tf.Decoder, positions="t5"), counting(4)))
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for name in ("ddp", "fsdp2"):
        assert_close(torch.tensor([rank[name] for rank in ranks]).mean(0), expected)
