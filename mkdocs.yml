site_name: pyvil
site_dir: build/site
theme: readthedocs
nav:
  - index.md
  - tutorials/ship-to-a-new-site.md
  - Train:
      - data.md
      - training.md
      - targets.md
      - backbones.md
      - many-machines.md
  - Prove:
      - new-site.md
      - screening.md
  - Ship:
      - uncertainty.md
      - runs.md
  - Watch:
      - watching.md
  - Keep learning:
      - tutorials/the-second-month.md
      - second-month.md
  - For research:
      - tutorials/make-a-results-table.md
      - sweeps.md
      - baselines.md
      - papers.md
      - results.md
      - performance.md
  - For Pyro users:
      - tutorials/write-your-own-svi.md
      - pyro.md
      - methods.md
      - reference.md
  - glossary.md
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
