"""Runs a user's script in a Python of its own, and notices what it does. It traces nothing itself.

`launch.py` starts that Python, and `process.py` runs the script there. `channel.py` carries a
request in and an outcome back. `hooks.py` tells a listener of model calls, and `step_hooks.py` of
backward passes and optimizers' steps.
"""
