"""Training and measuring the model on one machine."""
