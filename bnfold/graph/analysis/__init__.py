"""Static analysis of a graph: constants, shapes, value ranges and categories of operators."""
