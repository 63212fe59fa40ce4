"""Prints scheduled loops as C, OpenCL C or CUDA C++."""
