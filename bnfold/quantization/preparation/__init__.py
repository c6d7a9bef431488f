"""Makes the float model that is quantized."""
