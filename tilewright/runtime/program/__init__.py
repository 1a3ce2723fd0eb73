"""A compiled program as plain data, and its listings.

The backends write it, files store it and the executors run it. Nothing here touches a device.
"""
