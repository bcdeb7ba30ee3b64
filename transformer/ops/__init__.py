"""A file for each op: argument checks, the choice of back end, and autograd."""
