"""Mirrors the store to a bucket or a folder. docs/design/remotes.md has the layout and the reasons."""
