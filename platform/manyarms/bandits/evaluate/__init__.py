"""`job: evaluate`: what another policy would have earned, from a log of decisions."""
