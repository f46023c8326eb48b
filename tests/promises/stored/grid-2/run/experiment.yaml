job: bandit
data:
  table: rows.csv
  label: arm
log_every: 10
policy:
  alpha:
    grid_search: [0.1, 1]
folder: ../
tune:
  metric: mean_reward
  mode: max
  search: random
  scheduler: none
  reduction: 3
  rungs: 2
  discount: 0.0
  seed: 0
