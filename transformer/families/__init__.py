"""The families of transformers checkpoints, each a mapping onto our stacks that can be read in both directions."""

from .bert import BERT, DISTILBERT, ROBERTA, XLM_ROBERTA
from .gpt2 import GPT2
from .llama import LLAMA, MISTRAL, QWEN2, QWEN3
from .t5 import T5

FAMILIES = {  # by model_type
    "gpt2": GPT2,
    "llama": LLAMA,
    "mistral": MISTRAL,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "bert": BERT,
    "roberta": ROBERTA,
    "xlm-roberta": XLM_ROBERTA,
    "distilbert": DISTILBERT,
    "t5": T5,
}
