"""Readers for the data that jobs run on."""
