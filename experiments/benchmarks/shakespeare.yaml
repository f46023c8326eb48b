# The outer search on tinyshakespeare.txt (from Andrej Karpathy's char-rnn), with a client for each speaker.
# The text is not shipped: put it beside this file, or give --set data.play=PATH.
job: fedex
workers: 0
data: {play: tinyshakespeare.txt}
model: {kind: lstm, hidden: [32]}
rounds: 25
clients_per_round: 5
evaluation: {finetune: true}
train:
  lr: {loguniform: [0.01, 10]}
  momentum: {uniform: [0, 1]}
  weight_decay: {loguniform: [1e-5, 0.1]}
  batch_size: {choice: [8, 16, 32]}
  dropout: {uniform: [0, 0.5]}
server:
  lr: {loguniform: [0.1, 10]}
  momentum: {choice: [0, 0.9]}
  decay: {choice: [0.99, 0.997, 0.999, 0.9997, 0.9999]}
fedex: {gamma: {uniform: [0, 1]}}
perturb: {arms: 27, eps: 0.1}
tune: {budget: 150, scheduler: sha, rungs: 3, metric: validation_loss}
