"""Estimators of a policy's value from logged decisions, and confidence intervals."""
