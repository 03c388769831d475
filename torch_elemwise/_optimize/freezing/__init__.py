"""te.optimize(freeze=True): what can be done once the weights are constants."""
