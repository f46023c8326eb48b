project: "archive"
maxiterations: 100
startworkload: ""
stopworkload: ""
object:
  - name: "codec"
    info:
      desc: "The module that compresses."
      get: "sed -n 's/^codec=//p' knobs_atune.conf"
      set: "sed -i 's/^codec=.*/codec=$value/' knobs_atune.conf"
      needrestart: "false"
      type: "discrete"
      dtype: "string"
      options: ["zlib", "bz2", "lzma"]
  - name: "level"
    info:
      desc: "Higher is smaller and slower."
      get: "sed -n 's/^level=//p' knobs_atune.conf"
      set: "sed -i 's/^level=.*/level=$value/' knobs_atune.conf"
      needrestart: "false"
      type: "continuous"
      dtype: "int"
      scope: [1, 9]
