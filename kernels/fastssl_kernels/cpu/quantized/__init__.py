"""The layers of a transformer for inference at reduced precision, on x86 CPUs with AVX2."""
