"""Changing the course of a started run: amendments and rewinds."""
