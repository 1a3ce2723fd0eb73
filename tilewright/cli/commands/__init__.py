"""A file for each subcommand, named after it, whose function `command` is what `main.py` runs.

`--help` imports every file, so a file must import the compiler only inside its functions.
A parameter whose type is a dataclass becomes one option for each field; see `cli/groups.py`.
"""
