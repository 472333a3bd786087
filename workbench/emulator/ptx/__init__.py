"""The `ptx` backend. It parses PTX, lowers it to micro-ops, and runs those on the CPU a warp at a time."""
