"""Watchers: handlers that tell the monitor what the next micro-op is about to do, or what the previous one has done.

The sanitizer keeps a *mark* for each byte of each register, which is 0 if the byte is defined. A register's marks lie
`warp.shadow` bytes after it, in the same layout. (That offset has nothing to do with the shadow memory that finds
races.) So a handler that only moves data will move the marks too, when it is called with that offset added to
`registers`. While `warp.tainted` is 0 the warp has no marks, and watchers skip that work.

A watcher's operand `site` is the number of its source line. In a watcher, `main` is the micro-op that it watches.
"""
