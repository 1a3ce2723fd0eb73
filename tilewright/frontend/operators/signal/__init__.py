"""Signal processing: Fourier transforms, their phases, windows and filter banks."""
