"""Gives each op the elementwise steps around it."""
