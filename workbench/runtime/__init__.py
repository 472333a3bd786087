"""Arrays, arguments and kernels, and the one path by which a launch reaches a device."""
