job: offline
seed: 0
workers: 0
device: auto
cpus_per_worker: 1.0
node_wait_seconds: 1800.0
checkpoint_seconds: 1000000.0
folder: ../
data:
  record:
    steps: 100
    epsilon: 0.0
    seed: 0
  infer_cuts: true
env: CartPole-v1
env_options: {}
algorithm:
  gamma: 0.99
  target_sync: 100
  hidden: [4]
  lr: 0.001
  threshold: 0.3
  expectile: 0.7
  temperature: 3.0
  tau: 0.005
  kind: cql
  options: {}
  standardize: true
  alpha: 1.0
  reward_scale: 1.0
  ridge: 1.0
epochs: 3
updates_per_epoch: 10
batch_size: 64
log_every: 5
evaluation:
  episodes: 2
  confirm_episodes: 2
  holdout: 0.3
  gamma: 0.99
