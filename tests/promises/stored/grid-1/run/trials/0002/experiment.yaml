job: bandit
seed: 0
workers: 0
device: auto
cpus_per_worker: 1.0
checkpoint_seconds: 10.0
folder: ../../../
data:
  table: ./rows.csv
  label: arm
  drop: []
  categorical: []
  options: {}
steps: 60
policy:
  kind: ucb
  alpha: 1.0
  ridge: 1.0
  epsilon: 0.0
  forgetting: 1.0
  neighbours: 50
  capacity: 50000
engine: native
batch: 1
sync_every: 1000
log_every: 10
baseline: true
