job: fedex
seed: 0
workers: 0
device: auto
cpus_per_worker: 1.0
node_wait_seconds: 1800.0
checkpoint_seconds: 1000000.0
folder: ../
data:
  table: ./rows.csv
  label: arm
  drop: []
  categorical: []
  numeric: []
  encoding_version: 3
  clients: 4
  options: {}
  test_fraction: 0.2
  validation_fraction: 0.2
  unseen_clients: 0
  version: 2
tuner: fedex
rounds: 6
clients_per_round: 4
model:
  kind: mlp
  hidden: [3]
  options: {}
space:
  lr: [0.01, 0.1, 0.3]
  dropout: [0.0, 0.3]
  momentum: [0, 0.5]
train:
  optimizer: sgd
  lr: 0.1
  momentum: 0.0
  weight_decay: 0.0
  batch_or_epoch: batch
  batch_size: 16
  mu: 0.0
  beta1: 0.9
  beta2: 0.999
  schedule:
    kind: constant
    warmup: 0
    final: 0.0
    decay: 0.99
    every: 1
fedex:
  sched: aggressive
  gamma: 0.0
  diff: false
  ratio: false
  cutoff: 0.0
  first_baseline: round
  psn: false
  pi_lr: 0.01
server:
  optimizer: sgd
  lr: 1.0
  momentum: 0.0
  decay: 1.0
  decay_every: 1
  beta1: 0.9
  beta2: 0.99
  tau: 0.001
  noise: 0.0
evaluation:
  every: 1
  finetune: false
  select_by: validation_loss
availability:
  drop_out: 0.0
  spread: 0.5
norm_guard: 5.0
aggregate: mean
personal: []
send_frozen: false
