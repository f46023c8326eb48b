# Would a bandit have earned more clicks than the fixed shares that chose these stories? The log is made up.
job: evaluate
data:
  log: evaluate_clicks.csv    # or Parquet, a LiveBandit's store, or Vowpal Wabbit's text
  arm: story
  reward: click
  propensity: propensity      # the chance that the logged arm had
  context: [age, device]
target: {kind: ucb, alpha: 0.25, epsilon: 0.05}   # or {kind: constant, arm: music}, or {saved: PATH}
