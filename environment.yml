name: graphopt
channels:
  - conda-forge
dependencies:
  - python=3.13
  - pytorch=2.14.1=cpu_mkl*
  - onednn
  - nlohmann_json
  - fmt
  - cli11
  - catch2
  - dlpack
  - cxx-compiler
  - cmake
  - ninja
  - ccache
  - clang-tools
  - ruff
  - mypy
  - pytest
  - transformers
  - jsonschema
  - pip
  - scikit-build-core
