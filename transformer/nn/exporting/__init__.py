"""Writing transformers' format, from the families' mappings read backwards."""
