"""Calls under meshes."""
