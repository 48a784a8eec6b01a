"""The Python side of idistrun. The command itself is a compiled program, and needs none of this."""
