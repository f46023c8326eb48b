# Handwritten digits as a bandit: guess each image's digit, and learn only whether the guess was right.
# The default learner, auto, has no settings and makes fewer mistakes than the linear ones.
job: bandit
seed: 0
data: {builtin: digits}     # your own: {table: rows.csv, label: COLUMN}
