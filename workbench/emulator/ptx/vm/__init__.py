"""The native part of the executor: its state, its scheduler, and a small handler for each kind of row."""
