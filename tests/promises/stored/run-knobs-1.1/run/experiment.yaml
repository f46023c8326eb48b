job: knobs
seed: 0
workers: 0
device: cpu
cpus_per_worker: 1.0
checkpoint_seconds: 1000000.0
folder: ../
trials: 8
engine: bandit
random_starts: 2
knobs:
  level:
    range: [1, 9]
    get: cat level
    set: echo $value > level
    restart: false
constraints: []
benchmark: echo seconds=$(cat level)
metrics:
  seconds:
    goal: minimize
    pattern: seconds=(\S+)
    weight: 1.0
read_back: true
independent: false
apply: false
max_failures: 10
