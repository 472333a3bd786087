"""`workbench bench`: times this package beside its peers, such as cuBLAS, and the hardware floor, in one run."""
