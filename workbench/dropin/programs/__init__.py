"""CUDA host code on the emulated device: whole programs for `workbench run`, and single functions for `wb.Library`.

`build` links the user's code with a stub for each CUDA function that it calls. `bridge` carries those calls to Python,
where the functions in `calls/` serve them from a `Context`.
"""
