"""Runs compiled programs. It imports nothing of the compiler."""
