"""`job: fedex`: simulated clients train one model while a tuner chooses their hyperparameters."""
