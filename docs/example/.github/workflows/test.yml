name: test
on: [push, pull_request]
permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest # no GPU, no driver, no CUDA toolkit
    env:
      NUMBA_CACHE_DIR: ${{ github.workspace }}/.cache/numba # the emulator's instructions
      WORKBENCH_CACHE_DIR: ${{ github.workspace }}/.cache/kernels
      TRITON_CACHE_DIR: ${{ github.workspace }}/.cache/triton
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
      - run: pip install -r requirements.txt
        env:
          WARP_WORKBENCH_URL: ${{ vars.WARP_WORKBENCH_URL }}
      - uses: actions/cache@v4
        with:
          path: .cache
          key: workbench-${{ github.run_id }} # a key is saved once, so each run takes the latest and saves its own
          restore-keys: workbench-
      - run: pytest --emulate # on a runner with a GPU, pass --require-gpu instead
