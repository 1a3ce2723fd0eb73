"""Signal processing: Fourier transforms, windows and filter banks."""
