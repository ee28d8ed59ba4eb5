"""What each of a source's `steps` does: one `Transform` class a step, in any module under this package."""
