"""Reads and rewrites jaxprs: `accelerate` and `explain`."""
