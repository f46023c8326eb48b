# 30 clients with unlike mixes of digits train one network while FedEx tunes their SGD.
# The space holds learning rates that diverge; the norm guard keeps those updates out of the average.
job: fedex
seed: 0
workers: 2                  # Ray actors that simulate the clients
data: {builtin: digits, clients: 30, dirichlet: 0.5}
rounds: 60
clients_per_round: 10
model: {kind: mlp, hidden: [64]}
space:
  lr: [0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0]
  momentum: [0, 0.5, 0.9]
  epochs: [1, 2, 4]
  batch_size: [16]
