# Handwritten digits as a bandit: guess each image's digit, and learn only whether the guess was right.
job: bandit
seed: 0
data: {builtin: digits}     # your own: {table: rows.csv, label: COLUMN}
policy: {kind: ucb, alpha: 0.25, ridge: 1.0}
engine: native              # or rllib
