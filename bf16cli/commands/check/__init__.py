"""`check`: someone else's output against what it should be. `compare` and `match` build on it.

Each of these files calls the next:

1. api.py opens the output, and chooses its format.
2. front_end.py binds the op to its inputs, and corrects the verdict for casts and constants.
3. guesses.py works out what the call leaves open, such as which inputs the kernel casts.
4. known_behaviours.py judges one such guess, and tries what is allowed if the output fails.
5. run.py holds the output to one reference, through measure.py, sample.py, assess.py, cause.py,
   rule.py and report.py. `compare` and `match` join here.

screen.py then puts the record into words.
"""
