"""Whole models for the benchmark. They are stock framework code, and know nothing of jaxconv."""
