"""`job: bandit`: a linear bandit plays a table or an environment."""
