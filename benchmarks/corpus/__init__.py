"""A corpus of ONNX files as their makers publish them. `gather` collects it, and `run` compiles it with no spec."""
