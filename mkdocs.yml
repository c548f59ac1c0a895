site_name: purejaxppo
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_options: {warnings: false}
            show_root_heading: true
            show_source: false
            show_bases: false
            heading_level: 2
nav:
  - Home: index.md
  - Tutorial:
      - quickstart.md
  - How-to guides:
      - environments.md
      - gymnasium.md
      - multi_agent.md
      - networks.md
      - extending.md
      - rewards.md
      - runs.md
      - sweeps.md
      - tuning.md
      - policies.md
      - devices.md
      - porting.md
  - Reference:
      - api.md
      - reference.md
      - config.md
      - cli.md
      - presets.md
      - suites.md
  - Explanation:
      - algorithm.md
      - backends.md
      - speed.md
      - results.md
      - architecture.md
