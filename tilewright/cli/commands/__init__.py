"""A file for each subcommand, named after it, whose function `command` is what `main.py` runs.

Every one is imported for `--help`, so it imports the compiler only inside that function.
"""
