"""A folder for each command, with its function in api.py, its record and its screen."""
