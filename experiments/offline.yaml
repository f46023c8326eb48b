# Learn to balance the pole from a log of random play, without ever exploring.
job: offline
env: CartPole-v1              # only to evaluate and to record; without one, held-out episodes judge
data:
  record: {steps: 20000}      # or your own log: {transitions: logs.npz}
algorithm: {kind: cql}        # or bcq, or bc
epochs: 5
updates_per_epoch: 1000
