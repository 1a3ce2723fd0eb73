"""A file for each subcommand, named after it, whose function `command` is what `main.py` runs.

Every one is imported for `--help`, so it imports the compiler only inside that function.
A parameter that is a dataclass stands for the options that are its fields.
"""
