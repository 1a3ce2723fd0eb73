"""Operators on images and boxes: resizing, sampling, regions of interest and suppression."""
