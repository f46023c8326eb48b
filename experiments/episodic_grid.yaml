# How many neighbours should a value rest on? Two settings, two seeds each, as a Tune grid.
job: episodic
seed: {grid_search: [0, 1]}
env: CartPole-v1
steps: 3000
memory: {neighbours: {grid_search: [11, 50]}}
tune: {metric: best_reward, mode: max}
