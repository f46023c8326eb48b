"""`job: evaluate` and `manyarms.evaluate`: what another policy would have earned, from a log of decisions."""
