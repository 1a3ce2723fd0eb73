"""Running a program on either device: the runner, executors, the stepper and timing.

What differs between devices is behind `context.Context`, which `cpu` and `cuda` implement.
"""
