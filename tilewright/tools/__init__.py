"""What the commands find out about a model: its contents, errors, profile and best schedules.

These use the compiler and the runtime as a caller would, and print nothing.
"""
