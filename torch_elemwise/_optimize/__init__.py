"""te.optimize and the torch.compile backend: they find the elementwise work in a graph."""
