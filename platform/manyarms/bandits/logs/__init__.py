"""Logs of a bandit's decisions, read a batch at a time so that their size does not matter."""
