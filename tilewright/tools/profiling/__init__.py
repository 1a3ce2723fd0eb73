"""Each kernel's time against the least that this machine could take, and views of that."""
