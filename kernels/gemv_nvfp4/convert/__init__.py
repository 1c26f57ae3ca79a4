"""Between NVFP4 and ordinary floats."""
