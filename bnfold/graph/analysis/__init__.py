"""What a graph tells without being run: constants, shapes, value ranges and kinds of operators."""
