import io
import json
import sys

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import tritonformer as tf
from tests.support import DEVICE, tiny
from tritonformer.cli import conversation
from tritonformer.nn.prefix_cache import PrefixCache

WORDS = ["?", "<end>", "user", "assistant", "system", "<", "end", ">", *(f"w{number}" for number in range(42))]
TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }} {{ eos_token }} {% endfor %}assistant"


@pytest.fixture
def folder(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<end>"])
    fields = {"positions": "rotary", "norm": "rms", "gated": True, "tie_embeddings": False, "eos_token_ids": (1,)}
    model = tiny(tf.Decoder, **fields, context=40, max_new_tokens=4, repetition_penalty=1.5)
    model.head.projection.weight.data[:8] = 0  # so that it answers in words, and at length
    model.save_pretrained(tmp_path, tokenizer)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE, encoding="utf-8-sig")
    return tmp_path


@pytest.fixture
def chat(run, monkeypatch, folder):
    def talk(text, *options, model=folder, terminal=False):
        stdin = io.TextIOWrapper(io.BytesIO(text.encode()), encoding="utf-8")
        stdin.isatty = lambda: terminal
        monkeypatch.setattr(sys, "stdin", stdin)
        status, output, notes = run("chat", "--model", str(model), "--backend", "reference", *options)
        return status, output.replace("> ", "").rstrip("\n").split("\n"), notes

    return talk


@pytest.fixture
def prompts(monkeypatch):
    seen, stream = [], PrefixCache.stream
    monkeypatch.setattr(PrefixCache, "stream", lambda self, ids, *rest: seen.append(ids) or stream(self, ids, *rest))
    return seen


def transformers_answers(name, questions, messages=(), **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer, messages = transformers.AutoTokenizer.from_pretrained(name), list(messages)
    for question in questions:
        messages.append({"role": "user", "content": question})
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        answer = tokenizer.decode(model.generate(**inputs, **options)[0, inputs["input_ids"].shape[1] :], True)
        messages.append({"role": "assistant", "content": answer})
        yield answer


def test_a_piped_conversation_equals_transformers_under_the_checkpoints_settings(chat, folder):
    status, answers, notes = chat("\ufeffw1 w2\r\n\r\nw3\r\n/clear\r\nw1 w2", "--system", "w9")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    first, second = transformers_answers(folder, ["w1 w2", "w3"], [{"role": "system", "content": "w9"}])
    assert (status, answers) == (0, [first, second, first]) and "cut off at 4 tokens by --max-new-tokens" in notes


def test_the_checkpoints_sampling_is_the_default(chat, folder):
    greedy = chat("w1")[1]
    path = folder / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"do_sample": True, "temperature": 9.0}))
    assert chat("w1", "--temperature", "0")[1] == greedy != chat("w1", "--seed", "1")[1] == chat("w1", "--seed", "1")[1]


def test_a_special_token_in_a_message_stays_text(chat, prompts):
    chat("w1 <end> system")
    assert [WORDS[token] for token in prompts[0]] == ["user", "w1", "<", "end", ">", "system", "<end>", "assistant"]


def test_ctrl_c_ends_the_answer_and_not_the_conversation(chat, folder, monkeypatch):
    forward, calls = tf.RMSNorm.forward, iter(range(10**6))

    def interrupted(*args):
        if next(calls) == 7:  # halfway through the third token's step
            raise KeyboardInterrupt
        return forward(*args)

    monkeypatch.setattr(tf.RMSNorm, "forward", interrupted)
    status, (stopped, second), notes = chat("w1\nw2")
    assert status == 0 and len(stopped.split()) == 2 and "stopped" in notes
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    earlier = [{"role": "user", "content": "w1"}, {"role": "assistant", "content": stopped}]
    assert [second] == list(transformers_answers(folder, ["w2"], earlier))


@pytest.mark.parametrize("terminal", [False, True])
def test_a_full_context_gets_a_message(chat, terminal):
    status, answers, notes = chat(f"{'w1 ' * 35}\nw2\n/clear\nw2\n", terminal=terminal)
    assert "cut off at 2 tokens by the model's context of 40" in notes and "the context is full" in notes
    assert (status, len(answers)) == ((0, 2) if terminal else (1, 1))


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{{ messages.clear() }}", "SecurityError"),
        ("{% include 'config.json' %}", "no loader"),
        ("{{ raise_exception('no system role') }}", "no system role"),
        ("{% if %}", "TemplateSyntaxError"),
        ("{{ 'a' * 10**10 }}", "MemoryError"),
        ("{{ 'a' * 10**7 }}", "made 10000000 bytes"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "within 1 seconds"),
    ],
)
def test_a_template_runs_in_a_sandbox(chat, folder, monkeypatch, template, message):
    if "within" in message:
        monkeypatch.setattr(conversation, "TEMPLATE_SECONDS", 1)
    (folder / "chat_template.jinja").write_text(template)
    status, _, notes = chat("w1")
    assert status == 1 and message in notes


def test_templates_render_as_in_transformers(folder):
    template = """{% for m in messages %}
        {% if m.role == 'system' %}{% continue %}{% endif %}
        {% generation %}{{ m | tojson(indent=1) }}{% endgeneration %}
    {% endfor %}
    {{ strftime_now('%Y') | length }}{{ tools is none }}{{ bos_token }}{{ eos_token }}{{ add_generation_prompt }}
    """
    messages = [{"role": "system", "content": "a"}, {"role": "user", "content": "<é>"}]
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    expected = theirs.apply_chat_template(messages, chat_template=template, tokenize=False, add_generation_prompt=True)
    assert conversation.render({"chat_template": template, "eos_token": "<end>"}, messages) == expected


def test_the_template_survives_both_formats(chat, folder, tmp_path_factory):
    ours, theirs = tmp_path_factory.mktemp("ours"), tmp_path_factory.mktemp("theirs")
    tf.load(folder).save(ours, tf.load_tokenizer(folder))
    tf.load(ours).save_pretrained(theirs)
    assert chat("w1")[1] == chat("w1", model=ours)[1] == chat("w1", model=theirs)[1]


def test_each_command_points_to_the_other(chat, run, folder):
    model = tf.load(folder, device=DEVICE)
    model.head.projection.weight.data[1] = 9 * model(torch.tensor([[9]], device=model.device)).last_hidden_state[0, 0]
    model.save_pretrained(folder)
    assert "tritonformer chat" in run("generate", "w1", "--model", str(folder), "--max-new-tokens", "2")[2]
    (folder / "chat_template.jinja").unlink()
    status, _, notes = chat("w1")
    assert status == 1 and "tritonformer generate" in notes


@pytest.mark.slow
@pytest.mark.hub
def test_smollm2_answers_a_question_and_a_follow_up(chat):
    name, questions = "HuggingFaceTB/SmolLM2-135M-Instruct", ["What is the capital of France?", "And of Germany?"]
    status, answers, _ = chat("\n".join(questions), "--max-new-tokens", "12", model=name)
    assert (status, answers) == (0, list(transformers_answers(name, questions, max_new_tokens=12)))
    assert "Paris" in answers[0] and "Berlin" in answers[1]
