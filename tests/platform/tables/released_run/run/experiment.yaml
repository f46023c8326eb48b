job: bandit
seed: 0
workers: 0
device: auto
cpus_per_worker: 1.0
checkpoint_seconds: 1000000.0
folder: ../
data:
  table: ./t.csv
  label: y
  drop: []
  categorical: [code]
  options: {}
steps: 30
policy:
  kind: ucb
  alpha: 0.25
  ridge: 1.0
  epsilon: 0.0
  forgetting: 1.0
  neighbours: 50
  capacity: 50000
engine: native
batch: 1
sync_every: 1000
log_every: 5
baseline: true
