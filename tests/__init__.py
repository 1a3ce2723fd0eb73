"""A regular package, so that the `tests` folder that xDSL installs cannot shadow it."""
