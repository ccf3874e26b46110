"""Time every command and library call beside a baseline.

`tasks` lists what is timed, and `process` runs each measurement in a new process. The other modules
are imported only by those processes, since a child's peak memory starts from its parent's.
"""
