"""Hugging Face transformers on the kernels: an attention back end, and what `swap` does to its models."""
