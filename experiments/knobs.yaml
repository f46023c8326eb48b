# Tune SQLite's pragmas for many small transactions and a sort, on a scratch database.
# No knob has a `set` command, so the benchmark gets each as the variable KNOB_NAME and nothing else changes.
# Some winners give up safety in a power cut for speed: list only the values that you could live with.
job: knobs
trials: 50
knobs:                      # the defaults are SQLite's own
  journal_mode: {options: [DELETE, TRUNCATE, PERSIST, WAL], default: DELETE}
  synchronous: {options: [NORMAL, FULL, EXTRA], ordered: true, default: FULL}
  locking_mode: {options: [NORMAL, EXCLUSIVE], default: NORMAL}
  temp_store: {options: [FILE, MEMORY], default: FILE}
  page_size: {options: [1024, 4096, 16384, 65536], default: 4096}
  cache_kib: {range: [64, 65536], default: 2000}
constraints: [cache_kib * 1024 >= 16 * page_size]
benchmark: python3 knobs_sqlite.py
metrics: {seconds: {goal: minimize, pattern: 'seconds=(\S+)', min: 0}}
timeout: 60
