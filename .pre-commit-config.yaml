# The tools come from the active environment: `pip install -e ".[dev]"` gives the versions that CI uses.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: system
        types: [python]
      - id: clang-format
        name: clang-format
        entry: clang-format -i
        language: system
        files: \.(cc|h|cu|cuh)$
      - id: import-linter
        name: import-linter
        entry: lint-imports --no-cache
        language: system
        files: ^flaxlap/.*\.py$
        pass_filenames: false
      - id: mypy
        name: mypy
        entry: mypy
        language: system
        files: ^flaxlap/.*\.py$
        pass_filenames: false
