"""Static analysis of a graph: constants, shapes, value ranges and classes of operators."""
