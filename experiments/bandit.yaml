# The digits with LinUCB, which takes microseconds a step and also runs on RLlib.
job: bandit
seed: 0
data: {builtin: digits}     # your own: {table: rows.csv, label: COLUMN}
policy: {kind: ucb, alpha: 0.25, ridge: 1.0}
engine: native              # or rllib
