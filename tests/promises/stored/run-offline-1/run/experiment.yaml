job: offline
seed: 0
workers: 0
device: auto
cpus_per_worker: 1.0
checkpoint_seconds: 1000000.0
folder: ../
data:
  record:
    steps: 100
    epsilon: 0.0
    seed: 0
env: CartPole-v1
env_options: {}
algorithm:
  kind: cql
  options: {}
  hidden: [4]
  lr: 0.001
  standardize: true
  gamma: 0.99
  target_sync: 100
  reward_scale: 1.0
  alpha: 1.0
  threshold: 0.3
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
