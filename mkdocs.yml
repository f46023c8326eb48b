site_name: manyarms
site_description: Try something, measure it, and learn what to try next.
strict: true
use_directory_urls: false  # so that the built pages also open from the disk
hooks: [docs/hooks.py]
exclude_docs: hooks.py
validation:
  nav: {omitted_files: warn}
  links: {anchors: warn, unrecognized_links: warn}

theme:
  name: material
  font: false  # no request to a font service
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [platform, models]
          options:
            preload_modules: [manyarms_models]
            inherited_members: true
            merge_init_into_class: true
            show_root_heading: true
            show_source: false
            show_bases: false
            heading_level: 3

nav:
  - index.md
  - Running: [experiments.md, tables.md, tune.md, scaling.md, cluster.md]
  - Bandits: [bandits.md, ranking.md, live.md, serving.md, evaluate.md]
  - Federated learning: [fedex.md, fedex-auto.md, fedex-policies.md, fedex-own.md, flower.md]
  - Knobs: [knobs.md, atune.md]
  - Sequential decisions: [offline.md, episodic.md]
  - Reference: [api.md, migrating.md, limits.md, formats.md]
  - Benchmarks:
      - benchmarks.md
      - benchmarks-bandits.md
      - benchmarks-fedex.md
      - benchmarks-knobs.md
      - benchmarks-offline.md
      - benchmarks-episodic.md
  - Working on it: [architecture.md, CONTRIBUTING.md]
