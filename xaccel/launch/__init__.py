"""Starting a script in several processes, and ending or restarting them all together.

`xaccel run` and `spawn` take the same two steps: `layout.plan` decides where the ranks run, and
`launcher.run` runs them. The processes are

    launcher (launcher.py) -> [torchrun] -> a rank's watchdog (watchdog.py) -> script (bootstrap.py)
"""
