"""Passes over the relax graph."""
