"""Estimates a launch's time on a GPU: a few blocks are recorded on the executor, and replayed on a model of one SM."""
