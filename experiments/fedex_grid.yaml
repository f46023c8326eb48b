# Random search over the policy's own options, with successive halving: 9 trials, then 3, then 1.
job: fedex
seed: 0
workers: 0                  # each trial simulates its own clients, and trials run side by side
data: {builtin: digits, clients: 30, dirichlet: 0.5}
rounds: 54
space:
  lr: [0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0]
  momentum: [0, 0.5, 0.9]
  epochs: [1, 2, 4]
fedex:
  sched: {choice: [aggressive, adaptive, auto]}
  gamma: {uniform: [0, 1]}
tune: {metric: validation_loss, samples: 9, scheduler: sha}
