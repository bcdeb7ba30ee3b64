"""`register()` makes attn_implementation="tritonformer" available in Hugging Face transformers."""

from .dropin.huggingface.backend import register

__all__ = ["register"]
