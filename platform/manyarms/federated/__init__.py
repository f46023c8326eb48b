"""`job: fedex`: simulated clients train one model while a policy tunes their hyperparameters."""
