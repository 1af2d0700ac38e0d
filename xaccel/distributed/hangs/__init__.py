"""Finds out that a job hangs, which rank is behind, and where.

    a rank counts its progress (heartbeat.py), and starts a monitor (watch.py)
    the monitor (monitor.py) reads the counts, and compares them with the others' (peers.py)
    when none moves, it takes the rank's stacks (stacks.py), and reports (report.py)

The monitor is a process, so it works whatever the rank is doing. There is one for each rank, so
it must stay small: it and all that it imports use the standard library alone.
"""
