"""Compiling and launching kernels, on a GPU or on the emulator."""
