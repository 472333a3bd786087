"""The native part of the executor: its state, its scheduler, and the handlers that carry out micro-ops."""
