# pFedEx: each client learns its own hyperparameters, and is tested after fine-tuning the global model with them.
job: fedex
seed: 0
workers: 2
data: {builtin: digits, clients: 20, dirichlet: 0.3}
rounds: 150
clients_per_round: 10
space:                      # FederatedScope's names work too
  train.optimizer.lr: [0.003, 0.03, 0.3]
  train.local_update_steps: [2, 10]
fedex: {psn: true, diff: true}
evaluation: {every: 10, finetune: true, select_by: finetuned_validation_loss}
