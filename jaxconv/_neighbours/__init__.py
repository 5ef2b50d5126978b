"""A convolution that does the work of the layers beside it. Only `accelerate` makes one."""
