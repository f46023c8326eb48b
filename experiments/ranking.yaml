# Pick one of 20 fresh candidates for each user, with Thompson sampling on a synthetic problem.
job: bandit
seed: 0
data:
  env: manyarms/Parametric-v0     # your own: module:Class
  options: {candidates: 20, features: 8, user_features: 4, noise: 0.5}
steps: 5000
policy: {kind: thompson}
