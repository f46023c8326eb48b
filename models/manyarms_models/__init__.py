"""The learners of manyarms: arrays in, arrays out. Only `rllib` needs Ray."""
