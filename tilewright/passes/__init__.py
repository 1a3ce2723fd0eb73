"""Every step from an imported graph to kernels and a host program.

`pipelines` lists the passes in order. Each folder holds one kind of pass.
"""
