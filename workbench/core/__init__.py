"""Types, layouts, errors, targets and launch records. Nothing here imports another part of the package."""
