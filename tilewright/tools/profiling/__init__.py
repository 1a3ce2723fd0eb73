"""Times each kernel, compares that with the machine's limits, and writes the page and trace."""
