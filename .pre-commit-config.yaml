# These use the tools in .venv, so that a commit is checked just as `make test` checks it.
repos:
  - repo: local
    hooks:
      - id: format
        name: ruff, with fixes
        entry: make format
        language: system
        types_or: [python, markdown]
        pass_filenames: false
      - id: lint
        name: ruff and mypy
        entry: make lint
        language: system
        types_or: [python, markdown]
        pass_filenames: false
