site_name: asyncaccel
site_description: An asyncio task scheduler for CUDA, CPUs and MPI
strict: true
use_directory_urls: false

theme:
  name: readthedocs
  navigation_depth: 3

hooks: [docs/hooks.py]
exclude_docs: |
  /hooks.py
  __pycache__/

validation:
  omitted_files: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            inherited_members: true
            merge_init_into_class: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Start:
      - tutorial.md
      - coming-from.md
  - Topics:
      - queues.md
      - memory.md
      - kernels.md
      - native-kernels.md
      - services.md
      - several-gpus.md
      - communication.md
      - halos.md
      - scheduler.md
      - replay.md
      - profiling.md
      - testing.md
  - Reference:
      - promises.md
      - settings.md
      - performance.md
      - api.md
  - Project:
      - design.md
      - contributing.md
