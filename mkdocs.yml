site_name: pyvil
site_dir: build/site
theme: readthedocs
nav:
  - index.md
  - Shipping to a new site:
      - tutorials/ship-to-a-new-site.md
      - data.md
      - backbones.md
      - new-site.md
      - screening.md
      - runs.md
      - watching.md
      - many-machines.md
  - Making a results table:
      - tutorials/make-a-results-table.md
      - training.md
      - sweeps.md
      - baselines.md
      - papers.md
      - results.md
      - performance.md
  - Working in Pyro:
      - tutorials/write-your-own-svi.md
      - pyro.md
      - uncertainty.md
      - methods.md
      - reference.md
  - Contributing:
      - architecture.md
      - development.md
validation:
  links:
    not_found: info  # Pages also link to files of the repository.
    anchors: warn
markdown_extensions: [tables]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: sphinx
            docstring_options: { warn_unknown_params: false, warnings: false }
            filters: public
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false
