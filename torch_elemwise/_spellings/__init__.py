"""What PyTorch's ops mean, in our steps and moves."""
