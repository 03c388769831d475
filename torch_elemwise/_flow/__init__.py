"""Functions with views, cat or writes: what they mean, their passes and their gradients."""
