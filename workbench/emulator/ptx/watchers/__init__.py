"""Handlers that tell the monitor what the row after them is about to do, or the one before has done.

A register's marks lie `warp.shadow` bytes after it, laid out as it is. So a handler that only moves data moves the
marks too, if it is called on those.
"""
