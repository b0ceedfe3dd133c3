"""The memory profiler: which module and line hold the peak, and which variable leaks."""
