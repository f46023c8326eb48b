job: episodic
seed: 0
workers: 0
device: auto
cpus_per_worker: 1.0
node_wait_seconds: 1800.0
checkpoint_seconds: 1000000.0
folder: ../
env: CartPole-v1
env_options: {}
max_episode_steps: 20
steps: 150
memory:
  merge_threshold: 0.01
  index: exact
  capacity: 30
  key_width: 2
  neighbours: 3
  delta: 0.001
  merge: true
  merge_rate: 0.0
encoder:
  hidden: [4]
train:
  gamma: 0.99
  horizon: 5
  lr: 0.00025
  memory_lr: 0.0
  batch_size: 4
  every: 16
  replay: 100000
exploration:
  warmup: 20
  epsilon: 0.1
  decay_steps: 3000
evaluation:
  every: 25
  episodes: 1
  confirm_episodes: 1
