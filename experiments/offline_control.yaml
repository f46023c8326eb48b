# Continuous control: learn to swing a pendulum up from a log of a clumsy controller.
job: offline
env: Pendulum-v1
data:
  record: {steps: 30000, policy: "offline_control:swing_up", epsilon: 0.7}    # 70% of its steps are random
algorithm: {kind: iql}
epochs: 4
updates_per_epoch: 2000
batch_size: 256
