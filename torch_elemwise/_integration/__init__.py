"""What PyTorch's compilers, transforms and tensor subclasses need to know of our ops."""
