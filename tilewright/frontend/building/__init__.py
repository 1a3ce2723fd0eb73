"""What an operator's function is written with: its node, checks, views and pieces of formulas.

Code belongs here if several families of operators need it.
"""
