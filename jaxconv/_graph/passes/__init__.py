"""Each file rewrites one thing that models do, and shows the stock code in its docstring."""
