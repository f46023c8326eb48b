# How conservative should CQL be on this log? The winner is confirmed on episodes that no choice has seen.
job: offline
seed: 0
env: CartPole-v1
data:
  record: {steps: 20000}
algorithm:
  kind: cql
  alpha: {grid_search: [0.1, 1, 10]}
epochs: 4
updates_per_epoch: 500
