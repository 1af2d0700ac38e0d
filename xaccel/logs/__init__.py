"""Logs: the records of a run, and the files, trackers and progress bar that they go to."""
