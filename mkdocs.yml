site_name: TileOPs
site_dir: build/site
strict: true
use_directory_urls: false # So that the site also opens from a folder.
exclude_docs: |
  /hooks.py
  __pycache__/
not_in_nav: /source/
hooks: [docs/hooks.py]
watch: [README.md, tileops, tileops_core]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # The default ones are fetched from Google.
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            preload_modules: [tileops_core]
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - index.md
  - Using:
      - install.md
      - levels.md
      - operators.md
      - layers.md
      - serving.md
      - transformers.md
      - checkpoints.md
      - training.md
      - migrating.md
      - compile.md
      - tuning.md
      - bundles.md
      - distributed.md
      - cli.md
  - Backends:
      - backends.md
      - rocm.md
      - ascend.md
  - Measurements:
      - support.md
      - speed.md
      - timing.md
      - conformance.md
  - Extending:
      - tutorial.md
      - inside.md
      - writing-a-spec.md
      - learning-tilelang.md
      - interpreter.md
      - writing-a-kernel.md
      - kernels.md
      - adding-a-backend.md
      - devices.md
      - adding-an-op.md
  - API:
      - api/products.md
      - api/experts.md
      - api/attention.md
      - api/latent.md
      - api/subquadratic.md
      - api/rows.md
      - api/library.md
      - api/backend.md
