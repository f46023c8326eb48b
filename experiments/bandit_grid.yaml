# Which exploration rule and width suit the digits? Six settings, three seeds each, as a Tune grid.
job: bandit
seed: {grid_search: [0, 1, 2]}
data: {builtin: digits}
policy:
  kind: {grid_search: [ucb, thompson]}
  alpha: {grid_search: [0.05, 0.25, 1.0]}
tune: {metric: mean_reward, mode: max}
