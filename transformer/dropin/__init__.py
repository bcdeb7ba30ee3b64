"""Stand-ins for torch's attention, and the means to move existing models onto the kernels."""
