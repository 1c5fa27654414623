"""Traces every model call of a user's script, which runs in a Python process of its own.

In the command's process, `launch.py` starts the script and reads what it found. In the script's
process, `process.py` runs it, `hooks.py` notices its model calls, `tracer.py` handles each one, and
`survey.py` keeps the worst. `protocol.py` has what passes between the two processes.
"""
