"""Builds and checks the binary wheels. docs/building.md describes the commands."""
