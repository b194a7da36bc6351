# The formatters, at the versions that `make lint` checks with.
repos:
  - repo: local
    hooks:
      - id: format
        name: ruff format and clang-format
        entry: make format
        language: system
        files: \.(py|cc|h|cuh)$
        pass_filenames: false
