"""Installs transformer/ as `tritonformer`, with kernels/ inside it through a symbolic link.

A top-level package named `kernels` would shadow the one that Hugging Face transformers imports.
"""

from setuptools import find_namespace_packages, setup

subpackages = find_namespace_packages("transformer", exclude=["*__pycache__*"])
setup(
    package_dir={"tritonformer": "transformer"},
    packages=["tritonformer", *(f"tritonformer.{name}" for name in subpackages)],
    package_data={"tritonformer": ["py.typed"], "tritonformer.kernels.tables": ["*.json"]},
)
