"""Off-policy evaluation: estimate from a log of decisions what another policy would have earned."""
