project: "archive"
engine: "bandit"
iterations: 24
random_starts: 5
benchmark: "python3 knobs_compress.py"
evaluations:
  - name: "seconds"
    info:
      get: "echo '$out' | awk '/^seconds/ {print $2}'"
      type: "positive"      # smaller is better
      weight: 20
  - name: "ratio"
    info:
      get: "echo '$out' | awk '/^ratio/ {print $2}'"
      type: "negative"      # larger is better
      weight: 80
