"""Autograd, in reverse and forward mode."""
