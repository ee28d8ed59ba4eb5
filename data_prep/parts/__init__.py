"""The first phase of a build: each input split goes through the source's steps and becomes a part."""
