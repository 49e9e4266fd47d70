"""One file for each primitive: its definition on unsharded tensors, and then its rules.

A "lower" rule gives its form on one rank of a mesh, a "decode" rule its form with a key-value cache, and an "outputs"
rule the logits that it is given. A rule reaches the mesh and the device only through the interpreter that it is handed.
"""
