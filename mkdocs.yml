# `make docs` builds the site. A warning, such as that of a broken link, fails the build.
site_name: Shardwright
site_dir: build/site
strict: true
use_directory_urls: false  # so that the pages open from disk, with no server
exclude_docs: /hooks.py

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/csv-ranker.md
      - tutorials/own-model.md
      - tutorials/from-torchrec.md
      - tutorials/cluster.md
  - Guides:
      - install.md
      - Train from a file:
          - training.md
          - data.md
          - models.md
          - evaluation.md
          - tuning.md
          - retrieval.md
          - bert.md
      - Shard a PyTorch model:
          - library.md
          - optimizers.md
          - weights.md
          - pytorch-tools.md
          - torchrec.md
      - Scale up:
          - planning.md
          - large-tables.md
          - clusters.md
          - gpu.md
      - Run in production:
          - checkpoints.md
          - daily.md
          - monitoring-and-inference.md
          - serving.md
  - Reference:
      - api.md
      - config.md
      - benchmarks.md
  - Project:
      - Overview and limits: repository/readme.md  # hooks.py makes it from README.md
      - architecture.md
      - contributing.md

theme:
  name: readthedocs
  highlightjs: false  # it would be loaded from another host
extra_css: [style.css]

hooks: [docs/hooks.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # read the source and never import it, so torch is not needed
            extensions: [docs/hooks.py:FenceExamples]
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            filters: ["!^_"]
            heading_level: 3
            line_length: 90
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}  # the theme has no colours for code
  - pymdownx.superfences
  - toc:
      permalink: true
      # The anchors that GitHub makes, so that a link works both there and on the site.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}
