site_name: tfdist
theme: readthedocs
use_directory_urls: false
hooks: [docs/pages.py]
exclude_docs: |
  pages.py
  __pycache__
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_source: false
            docstring_options: {warnings: false}
nav:
  - index.md
  - tutorial.md
  - Layouts: [layouts.md, fully-sharded.md, tensor-parallel.md, pipelines.md, slow-links.md]
  - Using it: [library.md, keras-hub.md, speed.md, guarantees.md, migrating.md]
  - Running it: [notebooks.md, launching.md, gpus.md, long-jobs.md, elastic.md, troubleshooting.md]
  - The trainer: [trainer.md, data.md, models.md, flags.md]
  - Reference: [api.md, performance.md, architecture.md, patches.md]
