"""The `python` step: running a user's function, and finding out what it imports and reads.

`step` is the Transform. It runs the code through `runner`, which tells an `observer` of imports. `hooks` reports
opened files to the observer, and calls into libraries to `calls`. `kernel_watch` and its `supervisor`
report what compiled code opens. `source` reads the code without running it.
"""
