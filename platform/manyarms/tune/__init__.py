"""Experiments with search ranges, on Ray Tune."""
