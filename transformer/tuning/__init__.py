"""Timing tile shapes on the user's GPU. Unlike the rest of the package, importing these modules imports Triton."""
