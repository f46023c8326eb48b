"""Contextual bandits: simulation, off-policy evaluation on logs, live use, and serving over HTTP."""
