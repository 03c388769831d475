"""te.fuse: traces a function into the text of a fused program."""
