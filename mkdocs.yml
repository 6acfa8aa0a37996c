site_name: dali-lifecycle
site_dir: build/site
strict: true
use_directory_urls: false # So that the site can be read from a disk.
exclude_docs: "*.py"

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/hide_internal.py]
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Start: index.md
  - Tasks:
      - migrating.md
      - datasets.md
      - lists.md
      - storage.md
      - video.md
      - samples.md
      - media.md
      - whole_videos.md
      - loop.md
      - trainers.md
      - clusters.md
      - pipelines.md
      - speed.md
      - memory.md
      - recipes.md
      - troubleshooting.md
  - Background:
      - promises.md
      - performance.md
      - architecture.md
  - Reference:
      - reference/manager.md
      - reference/sources.md
      - reference/reader.md
      - reference/trainers.md
      - reference/memory.md
      - reference/errors.md
      - reference/commands.md
      - reference/lists.md
      - reference/storage.md
      - reference/decoding.md
      - reference/formats.md
