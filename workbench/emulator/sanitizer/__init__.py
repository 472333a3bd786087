"""The monitor that watches a launch on the CPU: the sanitizer, the counters and the trace."""
