"""Running a program on either device: executors, stepping through it, and timing it."""
