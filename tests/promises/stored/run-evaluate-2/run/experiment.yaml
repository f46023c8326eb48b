job: evaluate
seed: 0
workers: 0
device: auto
cpus_per_worker: 1.0
node_wait_seconds: 1800.0
checkpoint_seconds: 1000000.0
folder: ../
data:
  log: ./rows.csv
  format: table
  arm: arm
  reward: reward
  propensity: propensity
  context: [x]
  categorical: []
target:
  kind: ucb
  alpha: auto
  ridge: 1.0
  forgetting: 1.0
  epsilon: 0.0
  batch: 1
  replay: false
holdout: 0.3
folds: 5
confidence: 0.95
