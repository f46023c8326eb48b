job: knobs
seed: 0
workers: 0
device: cpu
cpus_per_worker: 1.0
node_wait_seconds: 1800.0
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
    pattern: seconds=(\S+)
read_back: true
independent: false
apply: false
max_failures: 10
start_from: []
