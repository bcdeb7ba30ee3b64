"""Modules: the configuration, one block, and the three stacks."""
