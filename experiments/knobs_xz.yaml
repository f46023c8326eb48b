# Tune the xz compressor (Python's lzma) for the smallest output in 0.2 seconds.
# The report shows the trade-off between size and time. To give a finished run more trials:
#   manyarms run knobs_xz.yaml --out runs/xz
#   manyarms run knobs_xz.yaml --set start_from=runs/xz
job: knobs
trials: 40
max_seconds: 120
knobs:                      # the defaults are those of xz -1
  mode: {options: [FAST, NORMAL], default: FAST}
  match_finder: {options: [HC3, HC4, BT2, BT3, BT4], default: HC4}
  dict_size: {options: [16384, 65536, 262144, 1048576, 4194304], default: 1048576}
  nice_len: {range: [4, 273], log: true, default: 128}
  depth: {range: [1, 200], log: true, options: [0], default: 8}     # 0 lets xz choose
  lc: {range: [0, 4], default: 3}
  pb: {range: [0, 4], default: 2}
benchmark: python3 knobs_xz.py
metrics:
  size: {pattern: 'size (.+)'}
  time: {pattern: 'time (.+)', weight: 0, max: 200ms}
