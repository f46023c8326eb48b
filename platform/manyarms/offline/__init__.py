"""Training a policy from logged transitions: `job: offline`, and `offline_trainer` for Python."""
