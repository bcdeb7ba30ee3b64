"""Swapped models through Trainer and under FSDP2."""

import os

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard

import tritonformer as tf
from benchmarks.offline.work import watch
from tests.dropin.families import eager_model, labelled, step
from tests.support import DEVICE, assert_close


def fine_tune(name, folder, swapped, lora, packing):
    peft = pytest.importorskip("peft")  # which brings accelerate, as Trainer needs
    model = eager_model(name)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    examples = [{"input_ids": torch.randint(3, 50, (length,)).tolist()} for length in (3, 9, 5, 4, 8, 2, 7, 6)]

    def pad(batch):
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(each["input_ids"]) for each in batch], batch_first=True)
        return {"input_ids": ids, "attention_mask": ids != 0, "labels": ids.masked_fill(ids == 0, -100)}

    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        max_steps=2,
        optim="sgd",
        learning_rate=0.1,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=DEVICE == "cpu",
    )
    collator = transformers.DataCollatorWithFlattening() if packing else pad
    trainer = transformers.Trainer(tf.swap(model, fuse_loss=True) if swapped else model, arguments, collator, examples)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry], model.state_dict()


@pytest.mark.parametrize(("name", "lora", "packing"), [("qwen3", True, True), ("mistral", False, False)])
def test_trainer_with_accumulation_and_checkpointing(work, tmp_path, name, lora, packing):
    assert_close(*(fine_tune(name, tmp_path, swapped, lora, packing) for swapped in (True, False)))
    assert work.launches["cross_entropy_rows"] == work.launches["attention_dkdv"] == 4
    assert work.launches["gated_activation" if lora else "feed_forward_up"] >= 8


# The units beside the layers and the root.
SHARDINGS = {
    "the head in the root": lambda model: [],
    "the head alone": lambda model: [model.lm_head],
    "the head with the norm": lambda model: [[model.model.norm, model.lm_head]],
}


def compare_on_one_rank(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=2)
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    for sharding, units_of in SHARDINGS.items():
        ours, eager = (eager_model("llama", tie_word_embeddings=sharding == "the head in the root") for _ in range(2))
        tf.swap(ours, fuse_loss=True)
        for unit in (*ours.model.layers, *units_of(ours), ours):
            fully_shard(unit, mesh=mesh)
        batch = labelled((6, 6))
        with tf.backend("triton"), watch() as work:
            loss, gradients = step(ours, {name: rows[rank : rank + 1] for name, rows in batch.items()})
        dist.all_reduce(loss)
        assert_close((loss / 2, {name: each.full_tensor() for name, each in gradients.items()}), step(eager, batch))
        assert work.launches["feed_forward_backward"] == work.launches["cross_entropy_rows"] == 1, sharding
    dist.barrier()
    os._exit(0)  # on torch 2.11 a gloo rank sometimes aborts as the interpreter shuts down


@pytest.mark.interpreter
def test_fsdp2_gives_the_gradients_of_one_process(tmp_path):
    torch.multiprocessing.spawn(compare_on_one_rank, (tmp_path,), nprocs=2)
