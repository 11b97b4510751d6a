# Read by ./dev, which expects each dependency as name=version or name=version=build.
name: graphopt
channels:
  - conda-forge
dependencies:
  - python=3.13.16
  - pytorch=2.14.1=cpu_mkl*
  - onednn=3.13.4
  - nlohmann_json=3.12.0
  - fmt=12.1.0
  - cli11=2.7.2
  - xxhash=0.8.3
  - catch2=3.16.0
  - pybind11=3.0.4
  - cxx-compiler=2.0.0
  - gxx=15.3.0
  - cmake=4.4.4
  - ninja=1.13.2
  - ccache=4.14
  - clang-tools=22.1.0
  - clang-22=22.1.0
  - ruff=0.16.9
  - mypy=1.20.0
  - pytest=9.1.1
  - pytest-xdist=3.8.0
  - graphviz=14.1.2
  - cuda-cuobjdump=13.2.51
  - cuda-nvdisasm=13.2.51
  - transformers=5.9.0
  - accelerate=1.13.0
  - jsonschema=4.26.0
  - pip=26.2.1
  - scikit-build-core=1.1.1
