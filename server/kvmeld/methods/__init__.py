"""Methods: short recipes over the engine interface, one file each."""
