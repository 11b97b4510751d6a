# For your own repository's .github/workflows. It expects graphopt as a submodule in third_party.
name: model
on: [push, pull_request]
permissions:
  contents: read
jobs:
  compile:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          submodules: true
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: sudo apt-get update && sudo apt-get install -y libfmt-dev nlohmann-json3-dev libcli11-dev graphviz
      - id: source
        run: echo "commit=$(git -C third_party/graphopt rev-parse HEAD)" >>"$GITHUB_OUTPUT"
      - id: wheel
        uses: actions/cache@v4
        with:
          path: wheels
          key: graphopt-${{ steps.source.outputs.commit }}
      - if: steps.wheel.outputs.cache-hit != 'true'
        run: pip wheel --no-deps --wheel-dir wheels ./third_party/graphopt
      - run: pip install wheels/*.whl
      - run: python export.py model.json
      - run: >-
          graphopt model.json -o model.so --rules gelu.rules --arch portable --no-fallback
          --expect tanh_gelu=4 --budget kernels=30 --budget arena_bytes=1MB --report report.html
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: model
          path: |
            model.so
            report.html
