site_name: caldgemm
site_dir: build/site
use_directory_urls: false # so that the site also opens from a folder
hooks: [docs/site_hooks.py]

theme: readthedocs

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_section_style: list
            extensions: [docs/site_hooks.py]
            filters: ["!^_"]
            heading_level: 3
            inherited_members: [verdict]
            members_order: [__all__, source]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_toc_entry: false
            show_source: false

nav:
  - caldgemm: README.md
  - Using it:
      - docs/library.md
      - docs/linalg.md
      - docs/device-arrays.md
      - docs/drop-in.md
      - docs/mpi.md
      - docs/devices.md
      - docs/accuracy.md
      - docs/reliability.md
  - Measuring and tuning:
      - docs/performance.md
      - docs/linpack.md
      - docs/dgemm_bench.md
      - docs/tuning.md
      - docs/scheduling.md
      - docs/sweeps.md
      - docs/plugins.md
  - Looking up:
      - docs/reference.md
      - docs/architecture.md
      - CHANGELOG.md
