"""Floating-point groundwork: argument checks, outward rounding, precision and compilation."""
