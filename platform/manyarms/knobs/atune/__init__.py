"""A-Tune's files and its optimisers' pipe."""
