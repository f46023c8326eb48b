"""The scripts behind `make docs`. The pages themselves are in `docs/`."""
