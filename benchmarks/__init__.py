"""Benchmarks, offline compiles, work counts and the tuner. Not installed with the package."""
