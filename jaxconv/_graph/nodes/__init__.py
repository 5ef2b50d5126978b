"""The ops that a jaxpr is lifted to. Each knows the equations that it stands for."""
