site_name: jaxstream
site_description: A data loader for JAX in which a batch is a pure function of its definition and its step
site_dir: build/site
use_directory_urls: false  # So that the site can be read from a folder. Only its search needs a server.
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
exclude_docs: /tools/*.py
not_in_nav: /source/
hooks: [docs/tools/hooks.py]
watch: [jaxstream, examples]

theme:
  name: material
  font: false  # The default fetches fonts from another host.
  icon:
    logo: material/view-dashboard
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.top, search.highlight, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Switch to dark}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Switch to light}
extra_css: [tools/site.css]

markdown_extensions:
  - admonition
  - attr_list
  - mkdocs-click
  - pymdownx.highlight: {pygments_lang_class: true}
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 4}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            line_length: 88
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true
            signature_crossrefs: true

nav:
  - Home: index.md
  - Start here:
      - quickstart.md
      - tutorial.md
      - glossary.md
      - migrating.md
      - comparison.md
  - By job:
      - pretraining.md
      - streams.md
      - fine-tuning.md
      - translation.md
      - speech.md
      - images.md
      - tables.md
      - time-series.md
      - robot-episodes.md
      - gridded-data.md
      - graphs.md
      - tfds.md
      - simulators.md
  - Getting data in:
      - preparing.md
      - token-files.md
      - records.md
      - object-stores.md
  - Shaping a run:
      - recipes.md
      - mixtures.md
      - samplers.md
      - functions.md
  - Running it:
      - loader.md
      - frameworks.md
      - many-hosts.md
      - loss-spike.md
  - Looking up:
      - troubleshooting.md
      - reference.md
      - performance.md
      - limits.md
      - appendix.md
      - changelog.md
  - Development:
      - contributing.md
      - architecture.md
