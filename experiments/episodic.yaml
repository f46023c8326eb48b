# Neural Episodic Control learns to balance a pole from a few thousand steps, by remembering what followed them.
job: episodic
seed: 0
env: CartPole-v1            # any Gymnasium ID, or module:Class, with vector observations and discrete actions
steps: 8000
