"""The registry of benchmark cases, in the parts that `make gpu-report` runs one at a time."""

from . import attention, layers, models
from .case import OURS, Case, Problem

PARTS = {
    "dense": attention.dense_cases,
    "masks": attention.mask_cases,
    "bias": attention.bias_cases,
    "decode": attention.decode_cases,
    "norm": layers.norm_cases,
    "products": layers.product_cases,
    "generation": models.generation_cases,
    "encoder": models.encoder_cases,
    "training": models.training_cases,
}

__all__ = ["OURS", "PARTS", "Case", "Problem"]
