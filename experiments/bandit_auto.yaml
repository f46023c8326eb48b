# The digits again, with the bandit that has no settings. It makes fewer mistakes than the linear ones.
job: bandit
seed: 0
data: {builtin: digits}     # your own: {table: rows.csv, label: COLUMN}
policy: {kind: auto}
