"""The `kvmeld` command."""
