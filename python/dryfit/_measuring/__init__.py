"""The measuring API: gradient cases, real measurements, the profiler and operator analysis."""
