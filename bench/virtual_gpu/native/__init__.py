"""The C library that replaces CUDA, the C++ fast path for repeated operators, and how both are built."""
