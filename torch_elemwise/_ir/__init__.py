"""Programs, the op table, and PyTorch's spellings of our ops."""
