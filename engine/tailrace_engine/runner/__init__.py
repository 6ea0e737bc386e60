"""Carrying out a step plan on a device."""
