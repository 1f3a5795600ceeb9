"""Implementations in other libraries that fastssl is compared with."""
