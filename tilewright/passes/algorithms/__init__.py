"""Passes that compute a kernel's result in another way, with less arithmetic or less memory.

Each writes loops with smaller blocks inside, which the rules of `cpu` or `gpu` then schedule.
"""
