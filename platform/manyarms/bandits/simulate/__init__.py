"""`job: bandit`: a bandit plays a table or an environment."""
