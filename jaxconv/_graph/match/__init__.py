"""How to read a jaxpr."""
