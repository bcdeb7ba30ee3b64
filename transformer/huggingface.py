"""`register()` makes attn_implementation="tritonformer" available in Hugging Face transformers."""

from .dropin.huggingface import register

__all__ = ["register"]
