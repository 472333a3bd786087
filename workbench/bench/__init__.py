"""`workbench bench`: the product beside its peers and the hardware's floor, in one run."""
