"""The state that a kernel runs against, whichever CPU backend runs it."""
