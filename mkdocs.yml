# Zensical builds the site from this file: `make docs`.
site_name: manyarms
site_description: Try something, measure it, and learn what to try next.
docs_dir: build/pages
use_directory_urls: false  # so that the pages also open from the disk

theme:
  font: false  # no request to a font service
  features: [content.code.copy, navigation.sections]

extra:
  polyfills: [iframe-worker.js]  # manual/site.py writes it

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - offline
  - mkdocstrings:
      handlers:
        python:
          paths: [platform, models]
          options:
            preload_modules: [manyarms_models]
            inherited_members: true
            filters: ['!^_']
            merge_init_into_class: true
            show_root_heading: true
            show_source: false
            show_bases: false
            heading_level: 3

nav:
  - index.md
  - Start: [install.md, start.md, glossary.md]
  - Running: [experiments.md, tables.md, tune.md, scaling.md, cluster.md]
  - Bandits: [bandits.md, ranking.md, live.md, serving.md, replicas.md, evaluate.md]
  - Federated learning: [fedex.md, fedex-auto.md, fedex-policies.md, fedex-own.md, flower.md]
  - Knobs: [knobs.md, atune.md]
  - Sequential decisions: [offline.md, episodic.md]
  - Reference: [settings.md, api.md, migrating.md, limits.md, formats.md, CHANGELOG.md]
  - Benchmarks:
      - benchmarks.md
      - benchmarks-bandits.md
      - benchmarks-live.md
      - benchmarks-evaluate.md
      - benchmarks-fedex.md
      - benchmarks-knobs.md
      - benchmarks-offline.md
      - benchmarks-episodic.md
  - Working on it: [architecture.md, CONTRIBUTING.md]
