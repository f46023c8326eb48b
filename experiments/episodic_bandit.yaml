# The wheel: a thin rim pays 50 for the right arm, and elsewhere one safe arm is best. No line can say that.
# Compare the linear bandit:  --set 'policy={kind: ucb, alpha: 16}'
job: bandit
seed: 0
data: {env: manyarms/Wheel-v0, options: {delta: 0.9}}
steps: 10000
policy: {kind: episodic, alpha: 4}      # alpha is in units of reward
