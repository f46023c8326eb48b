"""Readers of logged transitions. Each format gives pieces, which are checked and joined in one place."""
