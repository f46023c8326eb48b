# Which ridge and forgetting suit this log? Trials are ranked on its first 70%, and the winner's result
# holds its score on the rest, which no choice has seen.
job: evaluate
seed: 0
data: {log: evaluate_clicks.csv, arm: story, reward: click, propensity: propensity, context: [age, device]}
target:
  kind: ucb
  epsilon: 0.05
  ridge: {grid_search: [1, 10]}
  forgetting: {grid_search: [1, 0.998, 0.95]}
holdout: 0.3
