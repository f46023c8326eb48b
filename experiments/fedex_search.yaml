# The FedEx paper's outer search: successive halving over 27 trials, 450 rounds in all.
# Each trial draws server settings and one client configuration; FedEx then learns among its neighbours.
job: fedex
seed: 0
workers: 0                  # each trial simulates its own clients, and trials run side by side
data: {builtin: digits, clients: 30, dirichlet: 0.5}
rounds: 50                  # for a trial that is never stopped
train:
  lr: {loguniform: [1e-4, 1]}
  momentum: {uniform: [0, 1]}
  weight_decay: {loguniform: [1e-5, 0.1]}
  epochs: {randint: [1, 6]}
  batch_size: {choice: [8, 16, 32, 64, 128]}
  dropout: {uniform: [0, 0.5]}
server:
  lr: {loguniform: [0.1, 10]}
  momentum: {choice: [0, 0.9]}
  decay: {choice: [0.99, 0.997, 0.999, 0.9997, 0.9999]}
fedex: {gamma: {uniform: [0, 1]}}
perturb: {arms: 27, eps: 0.1}                   # arms: 1 is the same search without FedEx
tune: {budget: 450, scheduler: sha, rungs: 3, metric: validation_loss}   # scheduler: none is random search
