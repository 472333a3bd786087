"""The shipped operations: their public calls, and the planning that turns a call into launches."""
