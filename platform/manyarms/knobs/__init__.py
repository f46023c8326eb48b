"""Tuning a real system's knobs."""
