"""Running untrusted Python and its tests in isolation."""
