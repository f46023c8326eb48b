"""A bandit in an application, with a durable log of its decisions."""
