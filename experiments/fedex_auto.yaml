# 30 clients with unlike mixes of digits train one network, with nothing to tune.
# Within the one run, the tuner finds the learning rate, steers it, and undoes any round that diverges.
job: fedex
tuner: auto
seed: 0
workers: 2                  # Ray actors that simulate the clients
data: {builtin: digits, clients: 30, dirichlet: 0.5}
rounds: 50
