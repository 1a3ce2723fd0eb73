"""Loading a program's machine code into this process, and calling it."""
