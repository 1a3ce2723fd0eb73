"""From lowered tir and vm to code."""
