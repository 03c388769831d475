"""Loading the extension, NVRTC, and private torch APIs."""
