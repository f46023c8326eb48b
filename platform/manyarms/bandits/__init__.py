"""Bandits at work: simulated, evaluated on logs, live and over HTTP."""
