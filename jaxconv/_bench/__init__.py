"""`python -m jaxconv bench`."""
