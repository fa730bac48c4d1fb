site_name: pyvil
site_dir: build/site
theme: readthedocs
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
