"""The native part of the monitor: what it does each time that a warp accesses memory or synchronises."""
