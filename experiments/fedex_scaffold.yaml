# Local training of your own: SCAFFOLD, on clients that each see only a few of the digits.
job: fedex
data: {builtin: digits, clients: 20, dirichlet: 0.1}
client: "fedex_scaffold:Scaffold"
train: {lr: 0.1, epochs: 5}
rounds: 30
