"""The native part of the monitor: what it does at each access and each synchronisation of one plane."""
