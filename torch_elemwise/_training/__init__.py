"""The loss and the optimizer for training in less memory."""
