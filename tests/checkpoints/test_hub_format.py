import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tritonformer as tf
from tests.checkpoints.families import MODELS, SIZES, inputs_for, saved
from tests.support import DEVICE, assert_close, padded_batch, tensor
from tritonformer.checkpoints import hub_format
from tritonformer.families import FAMILIES
from tritonformer.families.fields import Known
from tritonformer.families.generation_config import GENERATION
from tritonformer.storage import read_optional_json


@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients_equal_transformers(work, tmp_path, name):
    theirs = saved(tmp_path, *MODELS[name], max_shard_size="20KB" if name == "llama" else "1GB")
    ours = tf.load(tmp_path, device=DEVICE)
    inputs = inputs_for(name)
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    labels = tensor([2, 0]) if "sequences" in name else ids.masked_fill(mask == 0, -100)
    real = ... if name in ("t5", "flan") else mask.bool()

    expected = theirs(**inputs, labels=labels, output_hidden_states=True, output_attentions=True)
    with torch.no_grad():
        extra = {"decoder_input_ids": theirs._shift_right(labels)} if real is ... else {}
        output = ours(**inputs, **extra, output_hidden_states=True, output_attentions=True)
    assert_close(*(each.logits[... if "sequences" in name else real] for each in (output, expected)))
    side = "decoder_" if real is ... else ""
    assert_close(
        [state[real] for state in output.hidden_states], [state[real] for state in expected[f"{side}hidden_states"]]
    )
    assert_close(
        *(
            [layer.transpose(1, 2)[real] for layer in layers]
            for layers in (output.attentions, expected[f"{side}attentions"])
        )
    )

    loss = ours(**inputs, labels=labels).loss
    assert_close(loss, expected.loss)
    (loss + expected.loss).backward()
    family = FAMILIES[theirs.config.model_type].for_model(vars(ours.config))
    gradients = family.renamed({key: value.grad for key, value in theirs.named_parameters()})
    for key, parameter in ours.named_parameters():
        assert_close(parameter.grad, family.convert(key, parameter.shape, gradients))
    assert {"attention_dkdv", "norm_backward", "feed_forward_backward"} <= set(work.launches)


def test_a_bare_bert_gives_its_pooler_output(tmp_path):
    theirs, ids = saved(tmp_path, "BertModel", SIZES), padded_batch([5])[0]
    assert_close(tf.load(tmp_path, device=DEVICE)(ids).embedding, theirs(ids).pooler_output)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes, indent=1), encoding="utf-8-sig", newline="\r\n")


def edit_weights(folder, change):
    tensors = {name: value.clone() for name, value in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def test_an_output_weight_that_differs_overrules_a_config_that_says_tied(tmp_path):
    saved(tmp_path, *MODELS["flan"])
    output_weight = torch.randn(50, 24)
    edit_weights(tmp_path, lambda tensors: tensors.update({"lm_head.weight": output_weight}))
    edit_config(tmp_path, tie_word_embeddings=True, scale_decoder_outputs=False)
    model = tf.load(tmp_path)
    assert torch.equal(model.head.projection.weight, output_weight) and model.config.logit_scale == 1
    assert not model.training


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gpt2", {"model_type": "mamba"}, "'mamba' is not implemented"),
        ("gpt2", {"architectures": ["GPT2DoubleHeadsModel"]}, "GPT2DoubleHeadsModel is not implemented"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"activation_function": "mish"}, "'mish' is not implemented"),
        ("gpt2", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("gpt2", {"n_layer": 1}, "no place for the weight h.1"),
        ("gpt2", {"n_layer": 3}, "h.2.ln_1.weight is missing"),
        ("gpt2", {"n_layer": 10**9}, "weights are missing"),
        ("gpt2", {"n_inner": 7}, r"c_fc.weight has shape \(24, 96\)"),
        ("gpt2", {"n_embd": "wide"}, "width must be a positive integer"),
        ("gpt2", {"layer_norm_epsilon": -1}, "norm_eps must be a number of at least 0"),
        ("gpt2", {"layer_norm_epsilon": "1e-5"}, "norm_eps must be a number"),
        ("gpt2", {"num_hidden_layers": 1}, "unknown field num_hidden_layers"),
        ("gpt2", {"num_beams": 2}, "sets num_beams to 2"),
        ("qwen3", {"layer_types": ["linear_attention", "full_attention"]}, "layer_types must be"),
        ("qwen2", {"layer_types": None, "num_hidden_layers": 10**9}, "weights are missing"),
        ("roberta", {"hidden_act": "relu"}, "the head's GELU"),
        ("bert", {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ("bert sequences", {"problem_type": "regression"}, "problem_type"),
        ("llama", {"is_causal": False}, "sets is_causal to False"),
        ("llama", {"attention_bias": "false"}, "attention_bias must be True or False"),
        ("llama", {"rope_parameters": {"rope_type": "default", "mscale": 2}}, "unknown field mscale"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "'dynamic' is not implemented"),
        ("llama 3", {"tie_word_embeddings": False}, "lm_head.weight is missing"),
    ],
)
def test_what_cannot_be_run_faithfully_is_refused(tmp_path, name, changes, message):
    saved(tmp_path, *MODELS[name])
    edit_config(tmp_path, **changes)
    with pytest.raises(tf.CheckpointError, match=message):
        tf.load(tmp_path)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_field_that_transformers_knows_is_known_here(family):
    fields = transformers.AutoConfig.for_model(family).to_dict()
    known = hub_format._IN_ANY_CONFIG | Known(FAMILIES[family].defaults) | FAMILIES[family].others
    for known_here, names in ((known, fields), (GENERATION, transformers.GenerationConfig().to_dict())):
        assert not set(names) - {*known_here.honoured, *known_here.fixed, *known_here.harmless}
    defaults = FAMILIES[family].defaults
    follow_from_others = (
        "num_key_value_heads",
        "head_dim",
        "layer_types",
        "sliding_window",
        "num_decoder_layers",
        "rope_parameters",
    )
    assert all(
        fields.get(name, defaults[name]) == defaults[name] for name in defaults if name not in follow_from_others
    )


@pytest.mark.parametrize("name", ["qwen2", "qwen3", "mistral"])
def test_generated_tokens_equal_transformers(work, tmp_path, name):
    theirs, ids = saved(tmp_path, *MODELS[name]), padded_batch([5])[0]
    theirs.generation_config.update(repetition_penalty=1.6, eos_token_id=None)
    theirs.generation_config.save_pretrained(tmp_path)
    new = tf.load(tmp_path, device=DEVICE).generate(ids, max_new_tokens=8, eos_token_id=None)
    assert torch.equal(new, theirs.generate(ids, max_new_tokens=8)[:, 5:])
    assert work.launches["attention_cache_update"] and work.launches["normed_projection"]


def test_robertas_position_ids_count_from_its_offset(tmp_path):
    theirs, ids = saved(tmp_path, *MODELS["roberta"]), padded_batch([4])[0]
    ours, positions = tf.load(tmp_path, device=DEVICE), tensor([[5, 6, 7, 8]])
    assert_close(ours(ids, position_ids=positions).logits, theirs(ids, position_ids=positions).logits)
    assert ours.config.context == 510


@pytest.mark.parametrize(
    ("file", "fields", "name"),
    [
        ("config.json", {"new_idea": 1}, "new_idea"),
        ("generation_config.json", {"suppress_tokens": [3]}, "suppress_tokens"),
        ("generation_config.json", {"new_idea": 1}, "new_idea"),
        ("adapter_config.json", {"r": 8}, "adapter_config.json"),
    ],
)
def test_a_refusal_names_what_to_ignore(tmp_path, file, fields, name):
    theirs, ids = saved(tmp_path, *MODELS["gpt2"]), padded_batch([5])[0]
    (tmp_path / file).write_text(json.dumps(read_optional_json(tmp_path / file) | fields))
    with pytest.raises(tf.CheckpointError, match=rf"{file}.*ignore=\['{name}'\]"):
        tf.load(tmp_path)
    assert_close(tf.load(tmp_path, device=DEVICE, ignore=[name])(ids).logits, theirs(ids).logits)


def sentence_model(folder, **files):
    theirs = saved(folder, "BertModel", SIZES)
    kinds = {"Transformer": "", "Pooling": "1_Pooling"}
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in kinds.items()]
    (folder / "1_Pooling").mkdir()
    for name, content in ({"modules": modules, "1_Pooling/config": {"pooling_mode": "mean"}} | files).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return theirs


@pytest.mark.parametrize(
    "files", [{"sentence_bert_config": {"max_seq_length": 6}}, {"tokenizer_config": {"model_max_length": 6}}]
)
def test_a_sentence_model_ends_where_sentence_transformers_cuts_off(tmp_path, files):
    theirs, ids = sentence_model(tmp_path, **files), padded_batch([7])[0]
    model = tf.load(tmp_path, device=DEVICE)
    assert_close(model(ids[:, :6]).embedding, theirs(ids[:, :6]).last_hidden_state.mean(1))
    with pytest.raises(ValueError, match="7 tokens, but the model's context is 6"):
        model(ids)
    assert tf.load(tmp_path, ignore=["max_seq_length"]).config.context == 512


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"config_sentence_transformers": {"default_prompt_name": "query"}}, "default_prompt_name"),
        ({"config_sentence_transformers": {"truncate_dim": 8}}, "truncate_dim"),
        ({"sentence_bert_config": {"query_length": 8}}, "unknown field query_length"),
        ({"1_Pooling/config": {"pooling_mode": "mean", "include_prompt": False}}, "include_prompt"),
        ({"1_Pooling/config": {"pooling_mode_max_tokens": True}}, "'max_tokens' is not implemented"),
        ({"modules": [{"type": "sentence_transformers.models.Dense"}]}, "Dense"),
    ],
)
def test_what_else_sentence_transformers_would_do_is_refused(tmp_path, files, message):
    sentence_model(tmp_path, **files)
    with pytest.raises(tf.CheckpointError, match=message):
        tf.load(tmp_path)


def test_a_tokenizer_needs_no_tokenizer_json_and_may_be_asked_for_lower_case(tmp_path):
    sentence_model(tmp_path, tokenizer_config={"do_lower_case": False}, sentence_bert_config={})
    with pytest.raises(FileNotFoundError, match="has no tokenizer"):
        tf.load_tokenizer(tmp_path)
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nCat\ncat\n")
    assert tf.load_tokenizer(tmp_path).encode("Cat").ids == [2, 5, 3]
    (tmp_path / "sentence_bert_config.json").write_text('{"do_lower_case": true}')
    assert tf.load_tokenizer(tmp_path).encode("Cat").ids == [2, 6, 3]


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_rows_packed_by_their_positions_are_kept_apart(tmp_path, name):
    theirs, ids = saved(tmp_path, *MODELS[name]), padded_batch([9])[0]
    positions = tensor([[0, 1, 2, 3, 0, 1, 0, 1, 2]])
    ours, labels = tf.load(tmp_path, device=DEVICE), ids.masked_fill(positions == 0, -100)
    expected = theirs(ids, position_ids=positions, labels=labels, use_cache=False)
    assert_close(ours(ids, position_ids=positions).logits, expected.logits)
    assert_close(ours(ids, position_ids=positions, labels=labels).loss, expected.loss)
    assert_close(expected.logits[:, 6:], theirs(ids[:, 6:]).logits)


def test_t5_is_refused_in_float16(tmp_path):
    saved(tmp_path, *MODELS["t5"])
    with pytest.raises(tf.CheckpointError, match="overflow float16"):
        tf.load(tmp_path, dtype=torch.float16)


@pytest.mark.parametrize("file", ["model.safetensors", "config.json"])
def test_a_cut_off_or_missing_file_is_named(tmp_path, file):
    saved(tmp_path, *MODELS["gpt2"])
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:-9])
    with pytest.raises(tf.CheckpointError, match=file):
        tf.load(tmp_path)
    (tmp_path / file).unlink()
    with pytest.raises(FileNotFoundError, match=f"{file} is missing"):
        tf.load(tmp_path)


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent does not exist"):
        tf.load(str(tmp_path / "absent"))
