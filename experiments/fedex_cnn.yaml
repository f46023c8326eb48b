# Your own federation: the clients' datasets, a small CNN with batch norm, and the loss are in fedex_cnn.py.
job: fedex
seed: 0
workers: 2
data: {factory: "fedex_cnn:writers", options: {count: 16}, unseen_clients: 2}
model: {factory: "fedex_cnn:network", options: {channels: 8}, loss: "fedex_cnn:smoothed_loss"}
rounds: 30
clients_per_round: 6
space:
  lr: [0.01, 0.03, 0.1, 0.3]
  epochs: [1, 2]
  dropout: [0, 0.2]
server: {lr: 1.0, momentum: 0.3, decay: 0.99}
availability: {drop_out: 0.1, deadline: 2.5}    # some clients vanish, and the slowest come too late
evaluation: {every: 2, patience: 4}
