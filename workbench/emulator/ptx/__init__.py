"""The `ptx` backend: a parser, instructions by family, and a machine that runs them a warp at a time."""
