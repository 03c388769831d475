"""Loading the extension, and private torch APIs."""
