"""Nodes, sizes, layouts and program text; the op table, its derivatives and the chain rule."""
