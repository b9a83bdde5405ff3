# The hooks run the tools in .venv, so they download nothing and use the same versions as .ci/run.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --force-exclude
        language: unsupported  # pre-commit's name for a hook without a managed environment
        types: [python]
        require_serial: true
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: unsupported
        types: [python]
        require_serial: true
      # mypy and lint-imports check whole packages, which pyproject.toml lists.
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: unsupported
        files: &checked_files ^((search_spaces|trainables|tuner)/.*\.py|pyproject\.toml)$
        pass_filenames: false
      - id: lint-imports
        name: lint-imports
        entry: .venv/bin/lint-imports
        language: unsupported
        files: *checked_files
        pass_filenames: false
