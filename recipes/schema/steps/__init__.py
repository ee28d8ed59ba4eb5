"""The configs of the steps that a source lists under `steps`."""
