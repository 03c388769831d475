"""Runs functions of nodes, and records them and our ops for autograd."""
