"""Plugins, the functions and classes that users register: their registry, loading and checks."""
